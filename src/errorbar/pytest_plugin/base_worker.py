"""The entry point of the base's pytest process. Its argument is the file descriptor of the socket to head."""

import dataclasses
import os
import pickle
import socket
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from errorbar.operations.base_runtime.protocol import Call, Channel, Reply
from errorbar.pytest_plugin.base_protocol import CollectRequest, CollectResult, TestBinding
from errorbar.pytest_plugin.collection import describe_tests, format_value
from errorbar.pytest_plugin.definitions import get_parameters, list_marked_functions
from errorbar.pytest_plugin.hooks import WATCHER_NAME
from errorbar.pytest_plugin.trial_executor import TrialExecutor, format_reason
from errorbar.records.trial_context import Trial

# Head has selected the tests, and only head may write reports, start workers or open a debugger.
_OPTION_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("numprocesses", "deselect", "xmlpath", "htmlpath", "report_log", "basetemp"), None),
    **dict.fromkeys(("lf", "stepwise", "usepdb", "trace", "distload"), False),
    "keyword": "",
    "markexpr": "",
    "maxfail": 0,
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}
_INTERFACE_ERRORS = (ImportError, AttributeError, TypeError, LookupError)


class _BaseTestServer(TrialExecutor):
    """The plugin that replaces the test loop, and runs the trials that head requests."""

    def __init__(self, channel: Channel, calls: Iterator[Call]) -> None:
        super().__init__({})
        self._channel, self._calls = channel, calls
        self._first_call = next(calls)
        self.request: CollectRequest = self._first_call.arguments[0]
        self._errors: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTION_OVERRIDES)
        config.args = self.request.paths
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.pluginmanager.set_blocked(WATCHER_NAME)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.nodeid] = format_value(report.longreprtext.strip().rpartition("\n")[2])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        items = list_marked_functions(session.items)
        tests = describe_tests(items)
        self._case_ids = {item: test.id for item, test in zip(items, tests, strict=True)}
        self._items = {test.id: item for item, test in zip(items, tests, strict=True)}
        self._channel.send_message(Reply(self._first_call.id, CollectResult(tests, self._errors), []))
        for call in self._calls:
            self._channel.send_message(Reply(call.id, self._run_bound_trial(*call.arguments), []))
        try:
            session._setupstate.teardown_exact(None)
        finally:
            # Finishing the session would make other plugins publish the base's results.
            os._exit(0)

    def _run_bound_trial(self, binding: TestBinding, trial: Trial) -> tuple[dict[str, Any], bool]:
        """Return the trial's result, and whether it raised an error that suggests a missing interface."""
        item, self._trial = self._items[binding.template_id], trial
        try:
            values = {name: pickle.loads(content) for name, content in binding.pickled_values.items()}
            # The next test is never known in advance, so this ends the scopes of the previous one.
            item.session._setupstate.teardown_exact(item)
        except (Exception, pytest.fail.Exception) as error:
            result = self._build_result(trial, []) | {"outcome": "error", "reason": format_reason(error)}
            return result, isinstance(error, _INTERFACE_ERRORS)
        values |= {name: get_parameters(self._items[case])[name] for name, case in binding.source_ids.items()}
        original = getattr(item, "callspec", None)
        if original:
            item.callspec = dataclasses.replace(original, params=original.params | values)
        # Call the hook, so that warning filters and timeouts apply as they do in head.
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        if original:
            item.callspec = original
        return self._result, any(
            isinstance(error, _INTERFACE_ERRORS) for error in self._exceptions_by_phase.values()
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        self._result = self._build_result(self._trial, self._run_trial(item, self._trial, item.parent))
        return True


def main(descriptor: int) -> int:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    channel = Channel(connection)
    server = _BaseTestServer(channel, channel.iter_messages())
    if not any(type(finder).__name__ == "ImportGuard" for finder in sys.meta_path):
        sys.exit(f"{sys.executable} did not load the guard that keeps head's code out.")
    sys.path[:0] = server.request.import_paths
    return pytest.main(server.request.arguments, plugins=[server])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
