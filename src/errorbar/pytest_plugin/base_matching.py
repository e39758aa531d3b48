"""Match head's cases with the tests that a checkout of the base has collected."""

from collections.abc import Collection, Iterable, Sequence

from errorbar.pytest_plugin.base_protocol import CollectResult, TestBinding
from errorbar.pytest_plugin.definitions import TestDefinition
from errorbar.records.git_base import SuiteChanges
from errorbar.suite.outline import CaseOutline, SuiteOutline, diff_suite_outlines


class _TestFunction:
    """The parameter sets of one test function, indexed by their values."""

    def __init__(self, tests: Sequence[TestDefinition]) -> None:
        self.first_test = tests[0]
        self.tests_by_id = {test.id: test for test in tests}
        self.tests_by_parameters = {test.parameters_digest: test for test in reversed(tests)}
        self.ids_by_value = {
            name: {test.parameters[name].digest: test.id for test in tests if name in test.parameters}
            for name in self.first_test.parameters
        }

    def is_shared(self, name: str) -> bool:
        """Return whether the parameter `name` has one value in several cases, as a prompt would."""
        return len(self.tests_by_id) > 1 and len(self.ids_by_value.get(name, ())) == 1


def _group_by_function(tests: Iterable[TestDefinition]) -> dict[str, _TestFunction]:
    groups: dict[str, list[TestDefinition]] = {}
    for test in tests:
        groups.setdefault(test.function_id, []).append(test)
    return {function_id: _TestFunction(group) for function_id, group in groups.items()}


class TestMatcher:
    """Finds the test of one checkout that can run each of head's cases."""

    def __init__(
        self, checkout_index: int, collected: CollectResult, head_tests: Sequence[TestDefinition]
    ) -> None:
        self._checkout_index, self._errors = checkout_index, collected.errors
        self._head_functions = _group_by_function(head_tests)
        self._functions = _group_by_function(test for test in collected.tests if test.is_active)
        removed_by_digest: dict[str, list[_TestFunction]] = {}
        for function_id, function in self._functions.items():
            if function_id not in self._head_functions:
                removed_by_digest.setdefault(function.first_test.assertions_digest, []).append(function)
        for function_id, function in self._head_functions.items():
            # A function that was renamed or moved is recognized by its name and its code.
            name = function_id.rpartition("::")[2]
            candidates = removed_by_digest.get(function.first_test.assertions_digest, [])
            namesakes = [item for item in candidates if item.first_test.function_id.endswith(f"::{name}")]
            if len(matches := namesakes or candidates) == 1:
                self._functions.setdefault(function_id, matches[0])

    def has_test(self, test: TestDefinition) -> bool:
        return (
            test.function_id in self._functions and test.id in self._functions[test.function_id].tests_by_id
        )

    def find_collection_error(self, test: TestDefinition) -> str | None:
        for node_id, error in self._errors.items():
            if node_id in ("", ".") or test.id.startswith((f"{node_id}::", f"{node_id}/")):
                return error
        return None

    def bind_test(self, test: TestDefinition, *, exact: bool) -> TestBinding | None:
        """Return how to run `test`, or `None` if no test here can.

        If `exact`, the assertions must be head's, and every parameter must equal head's or be plain data.
        """
        function = self._functions.get(test.function_id)
        if function is None or function.first_test.parameters.keys() != test.parameters.keys():
            return None
        template = (
            function.tests_by_id.get(test.id)
            or function.tests_by_parameters.get(test.parameters_digest)
            or function.first_test
        )
        if exact and template.assertions_digest != test.assertions_digest:
            return None
        source_ids, pickled_values = {}, {}
        for name, parameter in test.parameters.items():
            is_shared = function.is_shared(name) and self._head_functions[test.function_id].is_shared(name)
            if is_shared or template.parameters[name].digest == parameter.digest:
                continue
            if source_id := function.ids_by_value[name].get(parameter.digest):
                source_ids[name] = source_id
            elif exact and not parameter.is_data:
                return None
            elif template.id == test.id and not parameter.is_data:
                # Head's object has the state that head's code gave it, so the base keeps its own.
                continue
            elif parameter.pickled is None:
                return None
            else:
                pickled_values[name] = parameter.pickled
        return TestBinding(
            checkout_index=self._checkout_index,
            template_id=template.id,
            source_ids=source_ids,
            pickled_values=pickled_values,
        )


def diff_tests(
    base_tests: Sequence[TestDefinition],
    head_tests: Sequence[TestDefinition],
    deselected_ids: Collection[str] | None,
) -> SuiteChanges:
    """List the edits that could hide a drop. A test that head skips or marks xfail counts as removed.

    `deselected_ids` is `None` if head did not collect all of its tests, so that no removal can be known.
    """
    head_ids = {test.id for test in head_tests}
    compared_tests = [
        test
        for test in base_tests
        if test.id in head_ids or (deselected_ids is not None and test.id not in deselected_ids)
    ]
    return diff_suite_outlines(_build_outline(compared_tests), _build_outline(head_tests))


def _build_outline(tests: Iterable[TestDefinition]) -> SuiteOutline:
    cases = (
        CaseOutline(
            id=test.id,
            inputs_digest=test.parameters_digest,
            requirements=frozenset([test.assertions_digest]),
            allowances=frozenset(),
            is_active=True,
        )
        for test in tests
        if test.is_active
    )
    return SuiteOutline(cases=tuple(cases), settings={})
