"""What a party does between two exchanges: several steps on its own rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Request
from phalanx.estimators.base import Estimator, Step
from phalanx.estimators.minibatch import Minibatch
from phalanx.kernels.bridge import empty
from phalanx.objectives.base import Space
from phalanx.objectives.unrolled import pays, unrolled
from phalanx.protocols.local.corrections import Correction, Direction, Proximal, Walk
from phalanx.protocols.local.workload import Workload


@dataclass(frozen=True)
class Descent:
    """Repeats `y = project(y - lr * corrected estimate at y)`.

    An estimator with memory needs a workload that does not vary.
    """

    estimator: Estimator
    workload: Workload
    lr: float
    space: Space
    ascent_lr: float | None = None
    """The step size of `space.ascending`, if it is not `lr`."""
    corrections: tuple[Correction, ...] = ()
    """Each wraps those before it."""
    momentum: float = 0.0
    """Undamped heavy ball on the corrected direction, from zero in every round."""

    def begin(self, step: Step, request: Request) -> Walk:
        pace = request.settings["pace"]
        rate: float | Tensor = self.lr * pace
        if self.ascent_lr is not None and self.space.ascending is not None:
            rate = torch.full_like(self.space.start, self.lr * pace)
            rate[self.space.ascending] = self.ascent_lr * pace
        # A simulation stacks parties that took up different requests.
        rounds = np.asarray(request.settings.get("versions", step.round))
        counts = self.workload.counts(step.key, step.parties, step.oracle.shares.counts, rounds)
        walk = Walk(step, request, counts, rate)
        for correction in self.corrections:
            correction.begin(walk)
        return walk

    def update(self, walk: Walk) -> Tensor:
        """`[k, d]`: where each party started, less where it ends."""
        step, size = walk.step, self._sgd_batch_size(walk)
        pulls = [c.weight for c in self.corrections if type(c) is Proximal]
        linear = len(pulls) == len(self.corrections) and self.space.project is None
        if size and linear and pays(step.oracle, walk.counts, size):
            batches = [replace(step, index=index).draw(size) for index in range(walk.counts.max())]
            lr = float(walk.rate)
            return unrolled(step.oracle, walk.start, batches, walk.counts, lr, sum(pulls))
        points = self._end_points(walk)
        return torch.sub(walk.start, points, out=points)

    def _sgd_batch_size(self, walk: Walk) -> int | None:
        """The batch size, if the steps are plain SGD but for any corrections."""
        if self.momentum or isinstance(walk.rate, Tensor) or type(self.estimator) is not Minibatch:
            return None
        return self.estimator.batch_size

    def _end_points(self, walk: Walk) -> Tensor:
        """`[k, d]`. Parties drop out of the stack as they finish."""
        start = walk.start
        points = empty(start, len(walk.counts), start.shape[-1]).copy_(start)
        everyone = walk.step
        moving, done = points, 0
        for count in np.unique(walk.counts):
            if done:
                walk.moving = np.flatnonzero(walk.counts >= count)
                walk.step = replace(everyone, parties=everyone.parties[walk.moving])
                moving = points[walk.moving]
            for index in range(done, count):
                walk.step.index = index
                moving = self._step(walk, moving)
                walk.step.refresh = False
            if done:
                points[walk.moving] = moving
            else:
                points = moving
            done = count
        walk.step, walk.moving = everyone, None
        return points

    def _step(self, walk: Walk, points: Tensor) -> Tensor:
        """The next points, in storage that no memory holds."""
        step, rate = walk.step, walk.rate
        if not self.corrections and (size := self._sgd_batch_size(walk)):
            step.oracle.descend(points, step.draw(size), float(rate))
        else:
            direction = self._direction(walk, points)
            out = points if type(self.estimator) is Minibatch else empty(points, *points.shape)
            if isinstance(rate, Tensor):
                points = torch.addcmul(points, direction, rate, value=-1, out=out)
            else:
                points = torch.sub(points, direction, alpha=rate, out=out)
        if self.space.project is not None:
            self.space.project(points)
        return points

    def _direction(self, walk: Walk, points: Tensor) -> Tensor:
        def estimate(at: Tensor) -> Tensor:
            result = self.estimator.estimate(walk.step, at)
            # Corrections write in place, and any other estimator may have kept its result.
            shared = self.corrections and type(self.estimator) is not Minibatch
            return result.clone() if shared else result

        corrected: Direction = estimate
        for correction in self.corrections:
            corrected = partial(correction.direction, walk, inner=corrected)
        direction = corrected(points)
        if not self.momentum:
            return direction
        if "velocity" not in walk.notes:
            walk.notes["velocity"] = torch.zeros_like(direction)
        velocity = walk.notes["velocity"]
        direction = direction.add(walk.current(velocity), alpha=self.momentum)
        velocity[slice(None) if walk.moving is None else walk.moving] = direction
        return direction
