"""The pytest plugin: the `memory` marker and `--elbowroom`. A suite that uses neither does not even import torch."""

import contextlib
import functools
import gc
import inspect
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from elbowroom import _native
from elbowroom._api.leaks import STEPS, TOLERANCE, LeakCheck
from elbowroom._api.measure import start_meter, stop_meter
from elbowroom._install import install_to_watch, recording_origins

_FIGURES = pytest.StashKey[tuple[int, int]]()
_USAGE = 'memory(limit="200MiB", check_leaks=True, steps=40, tolerance="1KiB")'
_ROWS = 15


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("elbowroom").addoption(
        "--elbowroom", action="store_true", help="list the tests that take the most tensor memory"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: fail if the test's tensors exceed the limit, or keep growing")


class _Check:
    """The checks that one test's markers ask for. For each setting, the nearest marker wins."""

    def __init__(self, item: pytest.Item) -> None:
        settings: dict[str, Any] = {}
        for marker in reversed(list(item.iter_markers("memory"))):
            settings |= ({"limit": marker.args[0]} if marker.args else {}) | dict(marker.kwargs)
        if unknown := settings.keys() - {"limit", "check_leaks", "steps", "tolerance"}:
            raise ValueError(f"it has no option {min(unknown)}")
        limit = settings.get("limit")
        self._item = item
        self._limit = None if limit is None else _native.parse_size("limit", str(limit))
        steps, tolerance = settings.get("steps", STEPS), settings.get("tolerance", TOLERANCE)
        self._leak_check = LeakCheck(steps, tolerance) if settings.get("check_leaks") else None
        self.is_empty = self._limit is None and self._leak_check is None

    def wrap(self, body: Callable[..., Any]) -> Callable[..., Any]:
        code = getattr(inspect.unwrap(body), "__code__", None)

        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self._checking() as runs:
                for run_number in runs:
                    with self._one_run(run_number, code, kwargs) as fixtures:
                        # pytest warns about a test that returns a value, so it must see that value.
                        if (value := body(*args, **fixtures)) is not None and self._leak_check is None:
                            return value
                        del value
            return None

        async def wait(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            with self._checking() as runs:
                for run_number in runs:
                    with self._one_run(run_number, code, kwargs) as fixtures:
                        await body(*args, **fixtures)

        return functools.wraps(body)(wait if inspect.iscoroutinefunction(body) else run)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[range]:
        self._problems: list[str] = []
        with contextlib.ExitStack() as stack:
            install_to_watch()
            _native.suspend_spilling_and_collecting(True)
            stack.callback(_native.suspend_spilling_and_collecting, False)
            if self._limit is not None:
                stack.enter_context(recording_origins())
            yield stack.enter_context(self._leak_check.watching()) if self._leak_check else range(1)
        if self._leak_check and self._leak_check.result.leaking:
            self._problems.append(str(self._leak_check.result))
        if self._problems:
            pytest.fail("\n".join(self._problems), pytrace=False)

    @contextlib.contextmanager
    def _one_run(self, run_number: int, code: object, fixtures: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """One run of the test's body. Yields the fixtures to pass to it."""
        if run_number == 0:
            with self.measuring(code):
                yield fixtures
        else:
            # `monkeypatch` keeps every value that it replaces, so each later run gets one of its own.
            with pytest.MonkeyPatch.context() as own:
                yield {name: own if isinstance(it, pytest.MonkeyPatch) else it for name, it in fixtures.items()}
        if self._leak_check:
            self._forget_what_pytest_keeps(code)
            self._leak_check.note_step()

    def _forget_what_pytest_keeps(self, code: object) -> None:
        """Drops pytest's own records of a run, which are not a leak in the test."""
        for handler in logging.root.handlers:
            if type(handler).__module__ == "_pytest.logging" and hasattr(handler, "records"):
                handler.records.clear()
        # `pytest.raises(...) as caught` puts the test's frame in a cycle, which is still in generation 0.
        if "raises" in getattr(code, "co_names", ()):
            for caught in gc.get_objects(0):
                if type(caught) is pytest.ExceptionInfo and caught._excinfo is not None:
                    _native.release_frames(caught.value)

    @contextlib.contextmanager
    def measuring(self, code: object = None) -> Iterator[None]:
        meter = start_meter(self._limit, code)
        try:
            yield
        finally:
            _, peak = self._item.stash[_FIGURES] = stop_meter(meter).read()[""]
        if self._limit is not None and peak > self._limit:
            sizes = [_native.size_text(size) for size in (peak, self._limit)]
            if sizes[0] == sizes[1]:
                sizes = [f"{size} bytes" for size in (peak, self._limit)]
            holders = meter.holders()
            table = f" Near the peak it was held by:\n{holders.text}" if holders and holders.text else ""
            self._problems.append(f"Tensor memory peaked at {sizes[0]}, over the limit of {sizes[1]}.{table}")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    is_listed = item.config.getoption("elbowroom")
    if not isinstance(item, pytest.Function) or not (is_listed or item.get_closest_marker("memory")):
        yield
        return
    body = item.obj
    try:
        check = _Check(item)
        wrapper = body if check.is_empty and not is_listed else check.wrap(body)
    except ValueError as error:
        message = f"The memory marker is wrong: {error}. Use it as in @pytest.mark.{_USAGE}"

        def wrapper(*_: Any, **__: Any) -> None:
            pytest.fail(message, pytrace=False)

    item.obj = wrapper
    # unittest finds an async method by its name, and ignores `item.obj`.
    is_by_name = item.instance is not None and inspect.iscoroutinefunction(body)
    own = vars(item.instance) if is_by_name else {}
    own[item.name] = wrapper
    yield
    own.pop(item.name, None)
    item.obj = body


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if call.when == "call" and _FIGURES in item.stash:
        # xdist sends a report's attributes to the process that prints.
        report.elbowroom = item.stash[_FIGURES]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.getoption("elbowroom"):
        return
    reports = [report for group in terminalreporter.stats.values() for report in group if hasattr(report, "elbowroom")]
    reports = list({report.nodeid: report for report in reports}.values())  # A subtest repeats its test's report.
    reports.sort(key=lambda report: (-report.elbowroom[1], report.nodeid))
    rows = [
        [_native.size_text(report.elbowroom[1]), _native.size_text(report.elbowroom[0], True), report.nodeid]
        for report in reports[:_ROWS]
    ]
    terminalreporter.section("elbowroom: the tests that use the most tensor memory")
    terminalreporter.write_line(_native.Shown("{}", [[["Peak", "Net", "Test"], *rows]]).text or "No test was measured.")
