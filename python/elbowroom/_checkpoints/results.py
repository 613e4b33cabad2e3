"""What `load`, `save` and `export` return and raise."""

from __future__ import annotations

from elbowroom._native import size_text
from elbowroom._results import Result, shown


class CheckpointError(ValueError, RuntimeError):
    """A checkpoint is damaged or unsafe, does not fit the object, or must not be overwritten.

    It is both types that `load_state_dict` raises.
    """


class Loaded(Result):
    path: str
    model_bytes: int
    optimizer_bytes: int
    freed_bytes: int
    ignored: list[str]

    @staticmethod
    def of(path: str, *, model_bytes: int, optimizer_bytes: int, freed_bytes: int, ignored: list[str]) -> Loaded:
        sizes = {"model_bytes": model_bytes, "optimizer_bytes": optimizer_bytes, "freed_bytes": freed_bytes}
        kinds = {"weights": model_bytes, "optimizer state": optimizer_bytes}
        what = " and ".join(f"{size_text(size)} of {kind}" for kind, size in kinds.items() if size) or "no tensors"
        lines = [f"Loaded {what} from {path}; freed {size_text(freed_bytes)}."]
        if ignored:
            lines.append(f"Skipped objects of these classes: {listed(ignored)}.")
        return Loaded(shown({"path": path, **sizes, "ignored": ignored}, *lines))


class Written(Result):
    path: str
    written_bytes: int
    freed_bytes: int

    @staticmethod
    def of(path: str, written_bytes: int, *, freed_bytes: int) -> Written:
        fields = {"path": path, "written_bytes": written_bytes, "freed_bytes": freed_bytes}
        freed = f"; freed {size_text(freed_bytes)}" if freed_bytes else ""
        return Written(shown(fields, f"Wrote {size_text(written_bytes)} to {path}{freed}."))


def listed(items: list[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
