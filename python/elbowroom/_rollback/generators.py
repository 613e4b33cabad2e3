"""Random generators. Saving one gives a function that puts its state back."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from elbowroom._optional import loaded_class
from elbowroom._patches.temporary import save_queued_seeds

Undo = Callable[[], object]


def generator_classes() -> tuple[type, ...]:
    """The classes of random generators. A `TokenStream`'s epoch counter is one, since it decides the next shuffle."""
    numpys = (loaded_class("numpy.random", name) for name in ("RandomState", "Generator", "BitGenerator"))
    return sum(
        numpys, (torch.Generator, random.Random, *loaded_class("elbowroom._tokens.epoch_counter", "EpochCounter"))
    )


def save_generator(generator: Any) -> Undo:
    if isinstance(generator, torch.Generator):
        # As bytes, since a tensor would count against a budget.
        state = bytearray(generator.get_state().tolist())
        return lambda: generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, loaded_class("elbowroom._tokens.epoch_counter", "EpochCounter")):
        return functools.partial(generator.set, generator.upcoming())  # type: ignore[attr-defined]
    if isinstance(generator, loaded_class("numpy.random", "RandomState")):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))  # type: ignore[attr-defined]
    bits = getattr(generator, "bit_generator", generator)
    return functools.partial(setattr, bits, "state", bits.state)


def save_default_generators() -> list[Undo]:
    undo: list[Undo] = [functools.partial(random.setstate, random.getstate()), save_generator(torch.default_generator)]
    if numpy := sys.modules.get("numpy"):
        undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False)))
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return undo + [save_generator(generator) for generator in torch.cuda.default_generators]
    return [*undo, save_queued_seeds()]
