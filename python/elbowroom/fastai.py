"""The callback for fastai."""

from elbowroom._api.recover import is_out_of_memory_or_interrupt
from elbowroom._frameworks.epoch_monitor import COLUMN, EpochMonitor
from elbowroom._frameworks.fastai.learner import EPOCH_METHOD, drop_batch
from elbowroom._native import is_running
from elbowroom._optional import needing
from elbowroom._patches.temporary import ErrorGuard

with needing("fastai", "elbowroom.fastai"):
    from fastai.callback.core import Callback, CancelEpochException, CancelFitException
    from fastai.learner import Recorder

__all__ = ["MemoryCallback"]


class MemoryCallback(Callback):  # type: ignore[misc]
    """Adds each epoch's peak to the table, frees a failed or interrupted step, and warns of a leak."""

    # After the recorder has made its columns, and before the progress bar and the CSV logger read them.
    order = Recorder.order + 1
    remove_on_fetch = True

    def __init__(self) -> None:
        self._epochs = EpochMonitor()

    def before_fit(self) -> None:
        self._epochs.begin_fit()
        ErrorGuard(self.learn, EPOCH_METHOD, self._fail)
        if (recorder := vars(self.learn).get("recorder")) is not None:
            recorder.metric_names.insert(len(recorder.metric_names) - recorder.add_time, COLUMN)

    def before_epoch(self) -> None:
        self._epochs.begin_epoch()

    def after_batch(self) -> None:
        if self.training:
            self._epochs.end_step()

    def after_validate(self) -> None:
        # Predicting validates too, outside any epoch.
        guard, recorder = map(vars(self.learn).get, (EPOCH_METHOD, "recorder"))
        if guard is not None and is_running(guard) and recorder is not None:
            recorder.log.append(self._epochs.peak_mib())

    def after_fit(self) -> None:
        ErrorGuard.remove(self.learn, EPOCH_METHOD)
        self._epochs.end_fit()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, CancelEpochException | CancelFitException):
            ErrorGuard.remove(self.learn, EPOCH_METHOD)
            self._epochs.fail(error)
            if is_out_of_memory_or_interrupt(error):
                drop_batch(self.learn)
