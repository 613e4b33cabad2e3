"""Predicts a pass that needs real values, from real passes over a few samples."""

from __future__ import annotations

import dataclasses

import torch

from elbowroom._summary.lending import tensors_of, with_tensors
from elbowroom._summary.step import Pass, Step, rehearse

# Batch normalisation refuses a single sample.
FEW, MORE = 2, 4


def batch_size(step: Step) -> int:
    return next((len(tensor) for tensor in tensors_of(step.batch) if tensor.dim()), 0)


def extrapolate(step: Step) -> Pass:
    """Each moment is scaled by itself, since the peak of a small batch lies elsewhere than that of a large one."""
    size = batch_size(step)
    few, more = (rehearse(_first_samples(step, count), is_dry=False) for count in (FEW, MORE))

    def scaled(at_few: int, at_more: int) -> int:
        return at_more + max(at_more - at_few, 0) * (size - MORE) // (MORE - FEW)

    def scaled_shapes(name: str, shapes: list[list[int]]) -> list[list[int]]:
        smaller = few.shapes.get(name, shapes)
        if list(map(len, smaller)) != list(map(len, shapes)):
            return shapes
        return [list(map(scaled, *pair)) for pair in zip(smaller, shapes, strict=True)]

    heights = {moment: scaled(few.heights.get(moment, height), height) for moment, height in more.heights.items()}
    # A loop over the samples has moments that only the larger pass reaches.
    heights[None, "peak", 0] = scaled(max(few.heights.values(), default=0), max(more.heights.values(), default=0))
    return dataclasses.replace(
        more,
        input_bytes=scaled(few.input_bytes, more.input_bytes),
        left_bytes=scaled(few.left_bytes - few.gradient_bytes, more.left_bytes - more.gradient_bytes)
        + more.gradient_bytes,
        heights=heights,
        calls={name: scaled(few.calls.get(name, calls), calls) for name, calls in more.calls.items()},
        shapes={name: scaled_shapes(name, shapes) for name, shapes in more.shapes.items()},
        saved={name: scaled(few.saved.get(name, 0), saved) for name, saved in more.saved.items()},
        trained=few.trained | more.trained,
    )


def _first_samples(step: Step, count: int) -> Step:
    size = batch_size(step)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() and len(tensor) == size:
            return tensor[:count]
        # A recurrent state has its layers first.
        return tensor[:, :count].contiguous() if tensor.dim() == 3 and tensor.shape[1] == size else tensor

    return dataclasses.replace(step, batch=with_tensors(step.batch, cut))
