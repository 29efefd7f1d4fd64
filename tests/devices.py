"""A tensor that takes the branches written for other devices, on a machine that has none."""

import torch


class Elsewhere(torch.Tensor):
    """Like a tensor on a GPU, it is not on the CPU and gives no array unless forced to."""

    is_cpu = False

    def cpu(self):
        return torch.Tensor._make_subclass(torch.Tensor, self)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a tensor on another device to numpy")
        return self.cpu().numpy()


def elsewhere(values):
    return torch.as_tensor(values).as_subclass(Elsewhere)
