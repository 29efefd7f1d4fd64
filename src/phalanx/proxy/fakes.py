"""Fake tensors, which have shapes and no values, adapted to running ordinary training code."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only


class _Forgetful(FakeTensorConverter):
    """Keeps no weak reference to a result, because `Module.to` refuses parameters that have one."""

    def set_tensor_memo(self, t: Tensor, v: FakeTensor) -> None:
        pass


class Fakes(FakeTensorMode):
    """While active, new tensors are fake, and real ones are never written."""

    def __init__(self) -> None:
        # With symbols, `loss.item()` works. A branch or shape that depends on a value still fails.
        symbols = ShapeEnv(allow_dynamic_output_shape_ops=False)
        super().__init__(allow_non_fake_inputs=True, shape_env=symbols, static_shapes=True)
        self.fake_tensor_converter = _Forgetful()

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        # PyTorch really performs arithmetic that has no fake operand, even in place.
        if isinstance(func, OpOverload) and func._schema.is_mutable:
            args, kwargs = tree_map_only(Tensor, self._faked, (args, kwargs))
        return super().dispatch(func, types, args, kwargs or {})

    def _faked(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.from_tensor(tensor)
