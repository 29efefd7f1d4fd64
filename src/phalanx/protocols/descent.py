"""What a party does between two exchanges: several steps on its own rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Request
from phalanx.estimators.base import Estimator, Step
from phalanx.estimators.minibatch import Minibatch
from phalanx.objectives.base import Space
from phalanx.protocols.corrections import Correction, Direction, Walk
from phalanx.protocols.workload import Workload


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
        points = walk.start.expand(len(walk.counts), -1).clone(
            memory_format=torch.contiguous_format
        )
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
        return torch.sub(walk.start, points, out=points)

    def _step(self, walk: Walk, points: Tensor) -> Tensor:
        """The next points, in storage that no memory holds."""
        estimator, step, rate = self.estimator, walk.step, walk.rate
        plain = not (self.corrections or self.momentum or isinstance(rate, Tensor))
        if plain and type(estimator) is Minibatch and estimator.batch_size is not None:
            step.oracle.descend(points, step.draw(estimator.batch_size), float(rate))
        elif isinstance(rate, Tensor):
            points = points.addcmul(self._direction(walk, points), rate, value=-1)
        else:
            points = points.sub(self._direction(walk, points), alpha=rate)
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
