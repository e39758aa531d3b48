"""Select the checks of a suite that can grade a trace, which lacks the vars of a case."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from errorbar.checks import Assertion
from errorbar.checks.base import Check, CheckError, Grade, Program
from errorbar.checks.expression import ExpressionCheck
from errorbar.checks.javascript import JavaScriptCheck
from errorbar.checks.python import PythonCheck
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.location import read_text
from errorbar.records.exchange import Answer
from errorbar.records.var_reads import VarReads, current_var_reads
from errorbar.suite.cases import AssertionBuilder, CheckEntry
from errorbar.suite.trace_suite import TraceSuite
from errorbar.templates import find_template_variables

_VAR_REFERENCE = re.compile(r"\bvars\b(?:\.(\w+)(?![\w(]))?")
_TEMPLATE_GLOBALS = {"range", "dict", "namespace"}


class _MissingVarError(CheckError):
    """A check read a var that only a case has."""


class _GuardedCheck(Program, kw_only=True):
    """A Python check that gives no grade if it reads one of `missing_vars`, even with a default value."""

    kind = "python"
    inner: PythonCheck
    missing_vars: frozenset[str]

    async def grade(self, answer: Answer) -> Grade:
        reads = VarReads()
        try:
            with current_var_reads.set(reads):
                return await self.inner.grade(answer)
        finally:
            if names := self.missing_vars if reads.reads_all else self.missing_vars & reads.names:
                raise _MissingVarError(_describe_missing_vars(names))

    def explain_negated_failure(self, answer: Answer) -> str:
        return self.inner.explain_negated_failure(answer)


def _describe_missing_vars(names: Collection[str], verb: str = "needs") -> str:
    return f"it {verb} a case's {' and '.join(map(repr, sorted(names)))}"


class TraceChecks:
    """The checks under a suite's `defaults`, divided into those that apply to traces and those skipped."""

    def __init__(self, suite: TraceSuite) -> None:
        self._suite, self._builder = suite, AssertionBuilder(suite.path.parent)
        self._input_vars = suite.input_vars if len(suite.input_vars) == 1 else ()
        known_vars = {*suite.shared_vars, *self._input_vars}
        self._missing_vars = frozenset(suite.case_var_names - known_vars)
        self._entries: list[CheckEntry] = []
        self.skipped: list[tuple[str, str]] = []
        """The name of each skipped check, and the reason."""
        for index, entry in enumerate(suite.spec.defaults.checks):
            located_entry = entry, suite.location.get_child("defaults", "assert", index)
            names = set(find_template_variables(entry)) - _TEMPLATE_GLOBALS
            reason = _describe_missing_vars(names - known_vars) if names - known_vars else None
            if not reason:
                (assertion,), _ = self._builder.build([located_entry], self.get_vars("input"))
                reason = self._find_untracked_read(assertion.check, known_vars)
            if reason:
                self.skipped.append((_get_check_name(entry), reason))
            else:
                self._entries.append(located_entry)

    def _find_untracked_read(self, check: Check, known_vars: Collection[str]) -> str | None:
        """Return a reason to skip `check` if it may read a missing var and its reads cannot be tracked."""
        if not check.may_read_any_var():
            return None
        if not isinstance(check, ExpressionCheck | JavaScriptCheck):
            return _describe_missing_vars(self._missing_vars, "may read") if self._missing_vars else None
        names = set(_VAR_REFERENCE.findall(_read_source(check.value, self._suite.path.parent)))
        names = (names - {""}).difference(known_vars) | (self._missing_vars if "" in names else set())
        return _describe_missing_vars(names) if names else None

    def get_vars(self, prompt: str) -> dict[str, Any]:
        """Return the vars of a trace whose last user message is `prompt`."""
        return self._suite.shared_vars | ((self._input_vars and self._suite.extract_vars(prompt)) or {})

    def build_assertions(self, variables: dict[str, Any]) -> tuple[Assertion, ...]:
        assertions, _ = self._builder.build(self._entries, variables, has_typed_vars=True)
        return tuple(map(self._guard_assertion, assertions)) if self._missing_vars else assertions

    def _guard_assertion(self, assertion: Assertion) -> Assertion:
        if not isinstance(check := assertion.check, PythonCheck):
            return assertion
        guarded = _GuardedCheck(inner=check, missing_vars=self._missing_vars, weight=check.weight)
        return structs.replace(assertion, check=guarded)

    async def skip_checks_that_read_vars(self, answers: Sequence[Answer]) -> None:
        """Run each Python check on `answers`, and skip it if it reads a missing var."""
        for entry in list(self._entries):
            (assertion,), _ = self._builder.build([entry], self.get_vars("input"))
            if self._missing_vars and isinstance(
                check := self._guard_assertion(assertion).check, _GuardedCheck
            ):
                for answer in answers:
                    try:
                        await check.grade(answer)
                    except _MissingVarError as error:
                        self._entries.remove(entry)
                        self.skipped.append((assertion.name, str(error)))
                        break
                    except CheckError:
                        continue


def _get_check_name(entry: Any) -> str:
    return str(entry.get("name") or entry.get("type") if isinstance(entry, dict) else entry)


def _read_source(value: str, suite_directory: Path) -> str:
    if not value.strip().startswith(FILE_PREFIX):
        return value
    return read_text(suite_directory / re.sub(r":[\w$]+$", "", value.strip().removeprefix(FILE_PREFIX)))
