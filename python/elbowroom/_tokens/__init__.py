"""`TokenStream`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from elbowroom import _native
from elbowroom._optional import needing
from elbowroom._tokens.epoch_counter import EpochCounter

with needing("numpy", "TokenStream"):
    import numpy as np

    from elbowroom._tokens.mapped_texts import portable

Batch = tuple[torch.Tensor, torch.Tensor]


class TokenStream(IterableDataset[Batch]):
    """Batches of `(inputs, targets)` for a language model, int64 and `batch_size × length`, read across `texts`.

    The texts are never joined or copied. Each row goes on where it stopped in the batch before. Every pass is the next
    epoch, with the texts in a new order drawn from `seed`. Use it alone, or in `DataLoader(stream, batch_size=None)`.
    """

    def __init__(
        self, texts: Iterable[Any], length: int, batch_size: int, *, seed: int = 0, shuffle: bool = True
    ) -> None:
        if isinstance(texts, str | Mapping) or (not isinstance(texts, Iterable) and not hasattr(texts, "__getitem__")):
            raise TypeError(f"texts must be a sequence of token arrays, not a {type(texts).__name__}.")
        # Do not copy the list, which would take more memory than the index.
        self._texts: Any = texts if hasattr(texts, "__getitem__") and hasattr(texts, "__len__") else list(texts)
        self._length, self._batch_size = _whole("length", length, 1), _whole("batch_size", batch_size, 1)
        self._seed = _whole("seed", seed, 0) if shuffle else None
        self._index = self._make_index()
        self._epochs = EpochCounter()

    def __len__(self) -> int:
        return self._index.batches

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass, in workers too. Later passes count up from it."""
        self._epochs.set(_whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        # Not a generator: a worker must join the pass even if it is never asked for a batch.
        self._check_count()
        epoch = self._index.epoch(self._seed, self._epochs.begin())
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self._read(epoch.batch(number)) for number in range(first, len(self), step))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_texts": portable(self._texts), "_index": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._index = self._make_index()

    def __repr__(self) -> str:
        return f"TokenStream({len(self._texts)} texts, {len(self)} batches of {self._batch_size} × {self._length})"

    def _make_index(self) -> _native.TokenIndex:
        self._count = len(self._texts)
        lengths = (_checked_length(self._texts[number], number) for number in range(self._count))
        return _native.TokenIndex(lengths, self._length, self._batch_size)

    def _check_count(self) -> None:
        if len(self._texts) != self._count:
            raise RuntimeError(
                f"there were {self._count} texts when the stream was made, and now there are {len(self._texts)}. "
                "Make a new TokenStream."
            )

    def _read(self, spans: list[tuple[int, int, int]]) -> Batch:
        tokens, filled = np.empty(self._batch_size * (self._length + 1), np.int64), 0
        for number, start, end in spans:
            text = self._texts[number]
            if (length := len(text)) != (indexed := self._index.length(number) or 0):
                change = "shrunk" if length < indexed else "grown"
                raise RuntimeError(f"texts[{number}] has {change} since the stream was made. Make a new TokenStream.")
            piece = np.asarray(text[start:end])
            if piece.dtype.kind not in "iu":
                raise _not_integers(number, piece.dtype)
            tokens[filled : filled + len(piece)] = piece
            filled += len(piece)
        rows = tokens.reshape(self._batch_size, -1)
        # Separate contiguous copies, so that `view` works and masking the targets leaves the inputs alone.
        return torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())


def _whole(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not a {type(value).__name__}.") from None
    if not least <= number < 2**64:
        raise ValueError(f"{name} must be at least {least} and below 2**64, not {number}.")
    return number


def _checked_length(text: Any, number: int) -> int:
    """Checks a text and returns its length. It reads no token of an array, which may be on disk."""
    if isinstance(text, str):
        raise TypeError(f"texts[{number}] is a string. Tokenize it first, and pass the token ids.")
    if isinstance(text, torch.Tensor) and not text.is_cpu:
        raise ValueError(f"texts[{number}] is on {text.device}. Keep the texts on the CPU, and move each batch.")
    if not hasattr(text, "__len__") or getattr(text, "ndim", 1) == 0:
        raise TypeError(f"texts[{number}] is one {type(text).__name__}, not an array. For one text, pass [tokens].")
    if len(text):
        sample: Any = text if isinstance(text, np.ndarray | torch.Tensor) else np.asarray(text[:1])
        if sample.ndim != 1:
            raise ValueError(f"texts[{number}] has {sample.ndim} dimensions. Flatten it, or pass its rows as texts.")
        if not _is_integer(sample.dtype):
            raise _not_integers(number, sample.dtype)
    return len(text)


def _is_integer(dtype: torch.dtype | np.dtype[Any]) -> bool:
    if isinstance(dtype, torch.dtype):
        return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return dtype.kind in "iu"


def _not_integers(number: int, dtype: object) -> TypeError:
    return TypeError(f"texts[{number}] holds {dtype}, but token ids are integers. Convert it, for example to uint16.")
