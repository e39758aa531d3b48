"""Start the base's pytest processes, and run trials of head's cases in them."""

import contextlib
import os
import pickle
import socket
from typing import Any, Self

from errorbar.errors import InputError
from errorbar.operations.base_runtime.process import BaseProcess, spawn_process
from errorbar.pytest_plugin.base_protocol import BaseLaunch, CollectResult, TestBinding
from errorbar.records.trial_context import Trial
from errorbar.suite import SecretRegistry

_WORKER_MODULE = "errorbar.pytest_plugin.base_worker"


class BaseTests:
    """The base side of a session. Each xdist worker has a copy, which starts processes of its own."""

    def __init__(self) -> None:
        self.launches: list[BaseLaunch] = []
        self.bindings: dict[str, TestBinding] = {}
        """By case id. A case with no binding cannot run on the base."""
        self.first_round: dict[str, int] = {}
        """The number of base trials that run beside each case's first trials."""
        self.first_results: dict[str, dict[str, Any]] = {}
        """The result of the first trial of each case that was run to check its binding."""
        self._processes: dict[int, BaseProcess] = {}
        self._exit_stack = contextlib.ExitStack()

    def serialize(self) -> bytes:
        return pickle.dumps((self.launches, self.bindings, self.first_round, self.first_results))

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        tests = cls()
        tests.launches, tests.bindings, tests.first_round, tests.first_results = pickle.loads(content)
        return tests

    def start_process(self, checkout_index: int) -> CollectResult:
        """Start pytest in a checkout and return its tests. Raise `InputError` if the process fails."""
        launch = self.launches[checkout_index]
        log_path = launch.log_directory / f"pytest-{os.getpid()}.log"
        connection, child_connection = socket.socketpair()
        self._exit_stack.enter_context(connection)
        with child_connection:
            descriptor = child_connection.fileno()
            argv = [*launch.python_argv, "-P", "-m", _WORKER_MODULE, str(descriptor)]
            self._exit_stack.enter_context(
                spawn_process(argv, launch.working_directory, launch.variables, log_path, [descriptor])
            )
        process = BaseProcess(connection, log_path, launch.violations_path, SecretRegistry(os.environ))
        self._processes[checkout_index] = process
        self._exit_stack.callback(process.close, wait_for_teardown=True)
        result: CollectResult = process.call_blocking("load", launch.request)
        return result

    def probe_binding(self, case: str, binding: TestBinding, trial: Trial) -> bool:
        """Run the first trial of `case`. Return false if the base lacks something that the test uses."""
        result, lacks_interface = self._processes[binding.checkout_index].call_blocking(
            "send", binding, trial
        )
        if not lacks_interface:
            self.first_results[case] = result
        return not lacks_interface

    def passes_trial(self, binding: TestBinding, trial: Trial) -> bool:
        """Run a `trial` whose result is not recorded."""
        result, _ = self._processes[binding.checkout_index].call_blocking("send", binding, trial)
        return bool(result["outcome"] == "pass")

    def run_trial(self, case: str, trial: Trial) -> dict[str, Any]:
        """Return the result of `trial` on the base. Raise `InputError` if the base cannot be trusted."""
        if trial.index == 0 and case in self.first_results:
            return self.first_results[case]
        binding = self.bindings[case]
        if binding.checkout_index not in self._processes:
            collected_ids = {test.id for test in self.start_process(binding.checkout_index).tests}
            if missing_ids := sorted(self._list_required_ids(binding.checkout_index) - collected_ids):
                raise InputError(f"the base did not collect {missing_ids[0]} on every xdist worker.")
        return dict(self._processes[binding.checkout_index].call_blocking("send", binding, trial)[0])

    def _list_required_ids(self, checkout_index: int) -> set[str]:
        return {
            case
            for binding in self.bindings.values()
            if binding.checkout_index == checkout_index
            for case in (binding.template_id, *binding.source_ids.values())
        }

    def close(self) -> None:
        """Tear down the base's fixtures and end its processes."""
        self._exit_stack.close()
        self._processes.clear()
