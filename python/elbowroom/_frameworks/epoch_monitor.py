"""Measures the epochs of a fit, for the `MemoryCallback` of every framework."""

import warnings

from elbowroom import _native
from elbowroom._api.measure import start_meter, stop_meter
from elbowroom._api.recover import is_out_of_memory_or_interrupt, release
from elbowroom._install import install_to_watch
from elbowroom._torch.optimizer_steps import stop_growth_warning

COLUMN = "peak_memory_mib"


class EpochMonitor:
    """Measures one fit. It has no state worth saving, so it pickles as a new one."""

    def __init__(self) -> None:
        self._meter: _native.Meter | None = None
        self._start: dict[str, int] = {}
        self._watch: _native.GrowthWatch | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EpochMonitor, ()

    def begin_fit(self) -> None:
        install_to_watch()
        stop_growth_warning()
        self._watch = _native.GrowthWatch()

    def begin_epoch(self) -> None:
        self._meter = start_meter()
        self._start = {name: room.live_bytes for name, room in _native.device_usage().items()}

    def end_step(self) -> None:
        if self._watch is not None:
            self._warn(self._watch.note_step())

    def peak_mib(self) -> float:
        """The peak of live memory in this epoch, on the fullest GPU, or on the CPU if no GPU was used."""
        readings = self._meter.read() if self._meter else {}
        peaks = {name: self._start.get(name, 0) + peak for name, (_, peak) in readings.items() if name}
        return round(
            (max((peaks[name] for name in peaks if name != "cpu"), default=0) or peaks.get("cpu", 0)) / 2**20, 1
        )

    def end_fit(self) -> None:
        if self._meter is not None:
            stop_meter(self._meter)
        if self._watch is not None:
            self._warn(self._watch.finish())
        self._watch = None

    def fail(self, error: BaseException) -> None:
        self._meter = self._watch = None
        if is_out_of_memory_or_interrupt(error):
            release(error)

    def _warn(self, warning: str | None) -> None:
        if warning:
            self._watch = None
            warnings.warn(warning.replace("warning: ", "", 1).rstrip(), RuntimeWarning, stacklevel=2)
