"""Predicts a pass that needs real values, from real passes over a few samples."""

from __future__ import annotations

import dataclasses

import torch

from elbowroom._summary.step import Step, StepMemory, trace_step
from elbowroom._summary.storage_tracker import OperatorCall
from elbowroom._summary.substitutes import tensors_of, with_tensors

# Batch normalisation refuses a single sample.
FEW, MORE = 2, 4


def batch_size(step: Step) -> int:
    return next((len(tensor) for tensor in tensors_of(step.batch) if tensor.dim()), 0)


def extrapolate(step: Step) -> StepMemory:
    """Scales each operator call by itself, since a small batch has its peak at another call than a large one."""
    size = batch_size(step)
    few, more = (trace_step(_first_samples(step, count), is_fake=False) for count in (FEW, MORE))
    if full_sizes := _pairwise_sizes(few, more, size):
        # These results count at full size in both passes, so scaling leaves them unchanged.
        few, more = (trace_step(_first_samples(step, count), False, full_sizes) for count in (FEW, MORE))

    def scaled(at_few: int, at_more: int) -> int:
        return at_more + max(at_more - at_few, 0) * (size - MORE) // (MORE - FEW)

    def scaled_shapes(name: str, shapes: list[list[int]]) -> list[list[int]]:
        smaller = few.shapes.get(name, shapes)
        if list(map(len, smaller)) != list(map(len, shapes)):
            return shapes
        return [list(map(scaled, *pair)) for pair in zip(smaller, shapes, strict=True)]

    peaks = {call: scaled(few.peaks.get(call, peak), peak) for call, peak in more.peaks.items()}
    # A loop over the samples has operator calls that only the larger pass reaches.
    peaks[None, "peak", 0] = scaled(max(few.peaks.values(), default=0), max(more.peaks.values(), default=0))
    return dataclasses.replace(
        more,
        input_bytes=scaled(few.input_bytes, more.input_bytes),
        left_bytes=scaled(few.left_bytes - few.gradient_bytes, more.left_bytes - more.gradient_bytes)
        + more.gradient_bytes,
        peaks=peaks,
        calls={name: scaled(few.calls.get(name, calls), calls) for name, calls in more.calls.items()},
        shapes={name: scaled_shapes(name, shapes) for name, shapes in more.shapes.items()},
        saved={name: scaled(few.saved.get(name, 0), saved) for name, saved in more.saved.items()},
        trained=few.trained | more.trained,
    )


def _pairwise_sizes(few: StepMemory, more: StepMemory, size: int) -> dict[OperatorCall, int]:
    """The bytes, at `size` samples, of results that compare samples with each other, as a contrastive loss does."""
    # An operator that runs once for each sample has results that cannot be matched between the passes.
    looping = {source[:2] for source in few.results.keys() ^ more.results.keys()}
    pairs = {source: (at, more.results[source]) for source, at in few.results.items() if source[:2] not in looping}
    powers = {source: _batch_dimensions(small, large) for source, ((small, _), (large, _)) in pairs.items()}
    most_pairs = max((more.results[source][0].numel() for source, power in powers.items() if power > 1), default=0)
    sizes = {}
    for source, ((_, at_few), (shape, at_more)) in pairs.items():
        # A flattened or indexed copy of such a result can be recognised only by how fast it grows.
        if shape.numel() <= most_pairs and at_more >= 3 * at_few > 0:
            # A sample's share is a constant, plus a multiple of the number of its pairs, triples or more.
            low, high, full = (count ** max(powers[source] - 1, 1) for count in (FEW, MORE, size))
            share = at_more / MORE + (at_more / MORE - at_few / FEW) * (full - high) / (high - low)
            sizes[source] = round(share * size)
    return sizes


def _batch_dimensions(at_few: torch.Size, at_more: torch.Size) -> int:
    if len(at_few) != len(at_more):
        return 0
    return sum(small > 1 and small * MORE == large * FEW for small, large in zip(at_few, at_more, strict=True))


def _first_samples(step: Step, count: int) -> Step:
    size = batch_size(step)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() and len(tensor) == size:
            return tensor[:count]
        # A recurrent state has its layers first.
        return tensor[:, :count].contiguous() if tensor.dim() == 3 and tensor.shape[1] == size else tensor

    return dataclasses.replace(step, batch=with_tensors(step.batch, cut))
