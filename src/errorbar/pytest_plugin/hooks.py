"""The options, marker, fixture and hooks that every pytest session loads. The rest is imported lazily."""

import os
import sys
from collections.abc import Generator, Iterable
from typing import Any, Literal, NamedTuple, Self

import pytest

from errorbar.records.gate_options import GATE_OPTIONS, GateOption
lazy from errorbar.pytest_plugin.collection import describe_collection, get_case_id
lazy from errorbar.pytest_plugin.recorder import SessionRecorder
lazy from errorbar.pytest_plugin.trial_runner import MarkedTestRunner
lazy from errorbar.pytest_plugin.xdist import RecorderProxy, XdistCoordinator
lazy from errorbar.records.trial_context import Trial

MARKER = "errorbar"
WATCHER_NAME = "errorbar-watcher"
TRIAL_KEY = pytest.StashKey["Trial"]()


class StartupState(NamedTuple):
    """The state of the process before any `conftest.py` ran, which is all that a git base may inherit."""

    variables: dict[str, str]
    import_paths: list[str]
    option_names: frozenset[str]

    @classmethod
    def capture(cls, option_names: Iterable[str]) -> Self:
        return cls(dict(os.environ), list(sys.path), frozenset(option_names))


STARTUP_KEY = pytest.StashKey[StartupState]()


class PluginOption(NamedTuple):
    """A setting with a flag (`--errorbar-min-pass-rate`) and an ini key (`errorbar_min_pass_rate`)."""

    name: str
    metavar: str | None
    """`None` for a boolean flag."""
    help: str
    negates: str | None = None
    """The field of `Options` that this flag sets to `False`."""


def _convert_gate_option(option: GateOption) -> PluginOption:
    if option.enabled_by_default:
        return PluginOption(f"no_{option.name}", None, f"Do not {option.help.lower()}", option.name)
    return PluginOption(option.name, option.metavar, option.help)


PLUGIN_OPTIONS: tuple[PluginOption, ...] = (
    PluginOption(
        "repeat", "N", "Trials of each marked test. The flag overrides a marker, and a marker the ini key."
    ),
    PluginOption("seed", "N", "Give each trial a seed that is the same in every run."),
    *(_convert_gate_option(option) for option in GATE_OPTIONS if option.in_pytest),
    PluginOption("suite", "NAME", "The name of the runs and of NAME.baseline.json. Default: pytest."),
)

_RECORDING_FLAGS = (
    ("record", "replace", "Run the marked tests and write the baseline."),
    ("update", "update", "Record only new and edited tests, and delete removed ones from the baseline."),
    ("deepen", "deepen", "Add trials to the baseline of the same code."),
    ("accept", "accept", "Record the selected tests again, although they got worse. Keep the others."),
)


def format_flag(name: str) -> str:
    return f"--errorbar-{name.replace('_', '-')}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("errorbar", "repeated tests with error bars")
    for option in PLUGIN_OPTIONS:
        flag, help_text = format_flag(option.name), option.help.replace("%", "%%")
        if option.metavar:
            group.addoption(flag, metavar=option.metavar, help=help_text)
        else:
            group.addoption(flag, action="store_true", default=None, help=help_text)
        ini_type: Literal["string", "bool"] = "string" if option.metavar else "bool"
        parser.addini(f"errorbar_{option.name}", f"Same as {flag}.", type=ini_type, default=None)
    for name, mode, help_text in _RECORDING_FLAGS:
        group.addoption(
            format_flag(name), action="store_const", const=mode, dest="errorbar_record", help=help_text
        )
    parser.addini("errorbar_capture", "Record the model calls of marked tests.", type="bool", default=True)
    parser.addini("errorbar_base_setup", "A command that prepares the git base, or 'none'.", default=None)
    parser.addini(
        "errorbar_base_ignored_files", "The ignored files to copy to it.", type="args", default=None
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    early_config.stash[STARTUP_KEY] = StartupState.capture(vars(early_config.known_args_namespace))
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{MARKER}(repeat=None, tags=(), cluster=None): repeat this test, and gate on its rate."
    )
    if not any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan")):
        config.pluginmanager.register(_CollectionWatcher(config), WATCHER_NAME)


# The return type is quoted, because pytest evaluates the signature, which would resolve the import.
@pytest.fixture
def errorbar_trial(request: pytest.FixtureRequest) -> "Trial":  # noqa: UP037
    """Return the current trial's `index` and `seed`. Set its `output` to store the answer in the run."""

    return request.node.stash.get(TRIAL_KEY, None) or Trial(0, None)


class _CollectionWatcher:
    """A plugin that tracks collection, and registers the trial runner and recorder if a test is marked."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._channel = getattr(config, "workerinput", {}).get("errorbar")
        self._files: set[str] = set()
        self._marked_items: set[pytest.Item] = set()
        self._has_collection_errors = False
        self._collected: dict[str, Any] | None = None
        self._recorder: SessionRecorder | None = None
        self._workers: XdistCoordinator | None = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._files.add(collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_collection_errors |= report.failed

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.get_closest_marker(MARKER):
            self._marked_items.add(item)

    # Run before xdist's hook, so that the controller has the cases when it is told that collection finished.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items = [item for item in session.items if item.get_closest_marker(MARKER)]
        if not items and not self._is_gated():
            return

        deselected_items = self._marked_items.difference(items)
        self._collected = describe_collection(
            self._config, items, self._files, deselected_items, self._has_collection_errors
        )
        if recorded_ids := {case["id"] for case in self._collected.get("cases", ()) if not case["trials"]}:
            recorded_items = {item for item in items if get_case_id(item) in recorded_ids}
            session.items[:] = [item for item in session.items if item not in recorded_items]
            self._config.hook.pytest_deselected(items=list(recorded_items))
        if self._channel is not None:
            self._channel.send(("collected", self._collected))
        if items and "error" not in self._collected:
            sink = self._get_or_create_recorder() if self._channel is None else RecorderProxy(self._channel)
            self._config.pluginmanager.register(MarkedTestRunner(self._config, items, self._collected, sink))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        will_run = not session.testsfailed or self._config.option.continue_on_collection_errors
        if self._collected is not None and self._channel is None and will_run:
            self._get_or_create_recorder().open(self._collected)
        try:
            return (yield)
        finally:
            if self._recorder:
                self._recorder.close(session)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:

        self._workers = self._workers or XdistCoordinator()
        node.workerinput["errorbar"] = self._workers.connect(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        if self._workers and self._workers.collected and not self._recorder:
            self._get_or_create_recorder().open(self._workers.collected)
            self._workers.recorder = self._recorder

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if self._workers:
            self._workers.disconnect(node.workerinput["errorbar"])

    def _is_gated(self) -> bool:
        names = ("errorbar_against", "errorbar_min_pass_rate")
        config = self._config
        return config.option.errorbar_record or any(
            config.getoption(key) or config.getini(key) for key in names
        )

    def _get_or_create_recorder(self) -> SessionRecorder:

        if self._recorder is None:
            self._recorder = SessionRecorder(self._config)
            self._config.pluginmanager.register(self._recorder)
        return self._recorder
