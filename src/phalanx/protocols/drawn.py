"""The uniformly drawn iterate, of which the non-convex theorems speak."""

import torch

from phalanx.protocols.coordinator import Coordinator


def is_due(coordinator: Coordinator) -> bool:
    """Whether it is the present model's turn to be kept."""
    return coordinator.round >= int(coordinator.state.get("drawn/next", 0))


def keep_drawn(coordinator: Coordinator) -> int:
    """Keep the present model if it is its turn, and return the round of the next turn.

    Iterate `k` replaces the kept one with probability `1 / (k + 1)`, so whenever the run stops,
    the kept one is uniform among all so far.
    """
    state, round = coordinator.state, coordinator.round
    if is_due(coordinator):
        state |= {f"drawn/{name}": state[name] for name in ("point", "buffers") if name in state}
        turn = (round + 1) / (1 - coordinator.key.uniform("drawn iterate", round))
        state["drawn/round"] = torch.tensor(round)
        state["drawn/next"] = torch.tensor(int(min(turn, 2**62)))
    return int(state["drawn/next"])


def adopt_drawn(coordinator: Coordinator) -> int:
    """Make the kept iterate the model, and return its round. No round may follow."""
    state = coordinator.state
    state |= {name: state[f"drawn/{name}"] for name in ("point", "buffers") if name in state}
    return int(state["drawn/round"])
