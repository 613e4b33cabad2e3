"""The adapter for MMEngine."""

from collections.abc import Mapping
from typing import Any


def has_swapped_average(contents: Mapping[Any, Any]) -> bool:
    """Whether it is a checkpoint in which MMEngine has swapped `state_dict` and `ema_state_dict`."""
    return "message_hub" in contents and "ema_state_dict" in contents
