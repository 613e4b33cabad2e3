"""Resets a gradient scaler after a step that failed."""

from typing import Any


def reset_grad_scaler(scaler: Any) -> None:
    """Lets it unscale again: it refuses to do so twice with no update between. `scaler` may be None."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
