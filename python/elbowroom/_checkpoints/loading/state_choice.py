"""Chooses which of the states in a checkpoint is the model's, and refuses to guess."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import nn

from elbowroom._checkpoints.loading.optimizer_check import find_optimizer_states
from elbowroom._checkpoints.reading.files import Checkpoint
from elbowroom._checkpoints.reading.placeholders import Unread
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._checkpoints.state_names import State, bare, bare_path, view_of
from elbowroom._checkpoints.trees import Route, children, dotted, leaves, mappings_in
from elbowroom._frameworks import lightning, mmengine

# Words in a key. An average is never the model's own state. Other copies are passed over only if a usual key exists.
_AVERAGE = re.compile(r"\b((model|net|g)?(ema|swa)s?(model|net|state|weights)?|avg|averag(e|ed|ing)|shadow|polyak)\b")
_NOT_AN_AVERAGE = re.compile(r"\b(no|non|not|without|wo|before|pre) (ema|swa|avg|averaged?|averaging)\b")
_OTHER_COPY = re.compile(r"\b(teachers?|target|momentum|slow|best|ref|reference)\b")
_USUAL = re.compile(r"((state|dict|model|module|net|network|weights|params|checkpoint) ?)*")


@dataclasses.dataclass(frozen=True, eq=False)
class _Candidate:
    route: Route
    state: Mapping[str, Any]
    fit: tuple[int, int]  # How many of the model's names it has, and how many of those with the model's shape.
    is_part: bool = False  # It is the entries under one prefix of a larger state.


def names_a_copy(*keys: object) -> bool:
    """Whether the keys, or a file's name, say that the weights are a moving average or a teacher."""
    return _is_average(keys) or "teacher" in _words(keys)


def _is_average(route: Route) -> bool:
    return bool(_AVERAGE.search(_NOT_AN_AVERAGE.sub("", _words(route))))


def _words(route: Route) -> str:
    """`("modelEMA", "state_dict")` gives "model ema state dict"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", dotted(route))).lower()


def select(checkpoint: Checkpoint, key: str) -> object:
    """What `key` names: nested entries joined by dots, or a prefix of the names in a state."""
    if (found := _under(checkpoint.contents, key)) is None:
        keys = [dotted(route) for route, state in mappings_in(checkpoint.contents) if _holds_tensors(state) and route]
        keys = [dotted(route) for route, _ in find_optimizer_states(checkpoint.contents) if route] + keys
        remedy = f"It has {listed([repr(key) for key in keys])}." if keys else "Leave the key out."
        raise CheckpointError(f"{checkpoint.path} has nothing under the key {key!r}. {remedy}")
    return found


def _under(value: object, key: str) -> object:
    for name, child in children(value):
        if key == str(name):
            return child
        if key.startswith(f"{name}.") and (found := _under(child, key.removeprefix(f"{name}."))) is not None:
            return found
    return (_part(value, bare_path(key)) or None) if _is_state(value) else None


def find_state(checkpoint: Checkpoint, own: Mapping[str, Any], key: str | None) -> Mapping[str, Any]:
    root = checkpoint.contents if key is None else select(checkpoint, key)
    top = checkpoint.contents if isinstance(checkpoint.contents, Mapping) else {}
    if key is None and (key := lightning.key_of_unaveraged_weights(top)):
        root = top[key]
    # Names mislead if the model is an AveragedModel, whose own weights are the average.
    trusts_names = "n_averaged" not in own and not mmengine.has_swapped_average(top)
    shapes = {bare(name): _shape(value) for name, value in own.items()}
    candidates = list(_candidates(root, shapes))
    if not candidates:
        if not own and _is_state(root):
            return root
        raise CheckpointError(_no_state(checkpoint, root))
    chosen = _choose(candidates, root, trusts_names)
    if chosen is None:
        ranked = sorted(candidates, key=lambda it: it.fit, reverse=True)
        keys = [dotted((key, *it.route) if key else it.route) for it in ranked]
        raise CheckpointError(
            f"{checkpoint.path} holds several states, and it is not clear which is this model's own: "
            f"{listed([repr(key) for key in keys if key], 8)}. Nothing was changed. Choose one with key=, as in "
            f"load(model, path, key={next(filter(None, keys))!r})."
        )
    # A LightningModule keeps its network in an attribute. For other files, the user must name a part with `key`.
    if chosen.is_part and not lightning.is_checkpoint(top):
        return next(it.state for it in candidates if it.route == chosen.route[:-1])
    return chosen.state


def _candidates(root: object, shapes: Mapping[str, object]) -> Iterator[_Candidate]:
    """Every state in the file, and each part of one that has exactly the model's names."""
    optimizers = [route for route, _ in find_optimizer_states(root)]
    for route, state in mappings_in(root):
        # An optimizer's state, and a module's extra state, may hold tensors under any names.
        is_inside = any(route[: len(start)] == start != route for start in optimizers)
        if is_inside or "_extra_state" in dotted(route) or not _is_state(state):
            continue
        if not (_holds_tensors(state) or any(name.endswith("_extra_state") for name in state)):
            continue
        yield _Candidate(route, state, fit := _fit(state, shapes))
        if fit[0] < len(shapes):
            for prefix in _prefixes(state, shapes):
                if len(part := _part(state, prefix)) == len(shapes):
                    yield _Candidate((*route, prefix), part, _fit(part, shapes), is_part=True)


def _choose(candidates: list[_Candidate], root: object, trusts_names: bool) -> _Candidate | None:
    best_fit = max(it.fit for it in candidates)
    best = sorted((it for it in candidates if it.fit == best_fit), key=lambda it: it.is_part)
    if trusts_names:
        best = [it for it in best if not _is_average(it.route)] or best
    if not best_fit[0]:
        # The names may still be translated, or a hook may know them. Otherwise the error will list them.
        counts = {it: sum(isinstance(value, torch.Tensor) for value in it.state.values()) for it in best}
        best = [it for it in best if counts[it] == max(counts.values())]
    usual = [it for it in candidates if _USUAL.fullmatch(_words(it.route))]
    if all(it in usual or _OTHER_COPY.search(_words(it.route)) for it in best):
        best = [it for it in best if it in usual] or best
    if not _are_one(best):
        return None
    if not trusts_names or any(it in usual for it in best):
        return best[0]
    # The model's own weights may be there too, with an entry missing, under other names, or in another form.
    if names_a_copy(*best[0].route):
        return best[0] if _is_alone(best[0], root) else None
    return None if any(2 * it.fit[0] > best_fit[0] for it in usual) else best[0]


def _are_one(candidates: list[_Candidate]) -> bool:
    """Whether they are the same tensors, saved under several keys."""

    def identity(state: Mapping[str, Any]) -> dict[str, object]:
        return {bare(name): view_of(it) if isinstance(it, torch.Tensor) else id(it) for name, it in state.items()}

    return all(identity(it.state) == identity(candidates[0].state) for it in candidates[1:])


def _is_alone(candidate: _Candidate, root: object) -> bool:
    """Whether nothing else in the file could be weights."""
    known = {id(leaf) for leaf in leaves([candidate.state, [state for _, state in find_optimizer_states(root)]])}
    others = (leaf for leaf in leaves(root) if id(leaf) not in known)
    return not any(
        isinstance(leaf, Unread) or (isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.ndim)
        for leaf in others
    )


def _is_state(value: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def _holds_tensors(state: Mapping[Any, Any]) -> bool:
    return _is_state(state) and any(isinstance(value, torch.Tensor) for value in state.values())


def _shape(value: Any) -> object:
    return value.shape if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None


def _fit(state: Mapping[str, Any], shapes: Mapping[str, object]) -> tuple[int, int]:
    found = {bare(name): _shape(value) for name, value in state.items() if not isinstance(value, dict)}
    shared = found.keys() & shapes.keys()
    return len(shared), sum(shapes[name] in (None, found[name]) for name in shared)


def _prefixes(state: Mapping[str, Any], shapes: Mapping[str, object]) -> list[str]:
    """The prefixes under which the state has all of the model's names."""
    names, ending = set(map(bare, state)), f".{next(iter(shapes))}"
    prefixes = sorted(name.removesuffix(ending) for name in names if name.endswith(ending))
    return [prefix for prefix in prefixes if all(f"{prefix}.{name}" in names for name in shapes)]


def _part(state: Any, prefix: str) -> State:
    start = f"{prefix}."
    part = State((bare(name).removeprefix(start), it) for name, it in state.items() if bare(name).startswith(start))
    versions = {f"{bare_path(path)}.": entry for path, entry in (getattr(state, "_metadata", None) or {}).items()}
    vars(part)["_metadata"] = {path[len(start) : -1]: it for path, it in versions.items() if path.startswith(start)}
    return part


def _no_state(checkpoint: Checkpoint, root: object) -> str:
    if isinstance(root, Unread):
        return (
            f"{checkpoint.path} holds a whole pickled {root.name}, which cannot be read without running "
            "code. If you trust it, open it with torch.load(weights_only=False) or load_learner, and save its state."
        )
    return f"{checkpoint.path} holds no model weights. Pass a file written from a state_dict(), or by elbowroom.save."
