"""Checks that call a user's Python function, with errorbar's or promptfoo's signature."""

import asyncio
import contextlib
import inspect
import json
import math
import textwrap
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from errorbar.checks.base import CheckError, Grade, Program, TimeoutSeconds, UnitInterval
from errorbar.checks.promptfoo_values import build_check_context, get_output_value
from errorbar.checks.return_values import convert_return_value, grade_number, unwrap_numpy_scalar
from errorbar.records.exchange import Answer
from errorbar.records.var_reads import copy_tracked
from errorbar.truncation import truncate_text
from errorbar.user_code import UserFunction, UserFunctionError, run_in_thread
from errorbar.user_code.variadic import VariadicFunction

_RETURN_HINT = "Return a bool, a number from 0 to 1, a Grade, or a mapping with `pass` or `score`"


class ConfiguredAnswer(Answer, frozen=True, kw_only=True):
    """The argument of a check function: a copy of the answer, with the check's `config`."""

    config: dict[str, Any] = field(default_factory=dict)


class PythonCheck(Program, kw_only=True):
    """Grade with the Python function `function`, written as `file.py:name`."""

    kind = "python"
    function: str
    config: dict[str, Any] = field(default_factory=dict)
    threshold: UnitInterval = 0.5
    timeout_s: TimeoutSeconds = 60

    def setup(self, suite_directory: Path) -> None:
        relative_path = self.function.removeprefix("file://").rpartition(":")[0]
        try:
            source = (suite_directory / relative_path).read_bytes()
        except OSError:
            source = None  # A module name, or an invalid reference that `_load_function` reports.
        self._function, self._digest = _load_function(self.function, suite_directory, source)

    def resolved(self) -> dict[str, Any]:
        return {"code": self._digest}

    def may_read_any_var(self) -> bool:
        return False  # Its reads are tracked.

    async def grade(self, answer: Answer) -> Grade:
        copied_fields: dict[str, Any] = deepcopy(
            {
                "config": self.config,
                "scores": answer.scores,
                "metadata": answer.metadata,
                "tool_calls": answer.tool_calls,
                "messages": answer.messages,
            }
        )
        copied_fields["vars"] = copy_tracked(answer.vars)
        argument = ConfiguredAnswer(**msgspec.structs.asdict(answer) | copied_fields)
        try:
            async with asyncio.timeout(self.timeout_s):
                return_value = await self._function(argument)
        except TimeoutError:
            raise CheckError(f"{self.function} ran for over {self.timeout_s:g} s; see `timeout_s`") from None
        except UserFunctionError as crash:
            if not isinstance(crash.__cause__, AssertionError):
                raise CheckError(f"{self.function} raised {crash}") from None
            return_value = _grade_assertion_error(crash.__cause__)
        try:
            return convert_return_value(return_value, self.function, self.threshold)
        except (ValueError, msgspec.ValidationError) as error:
            raise CheckError(
                f"{self.function} returned {truncate_text(repr(return_value), 80)}: {error}. {_RETURN_HINT}."
            ) from None

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected {self.function} not to pass"


@lru_cache(maxsize=256)
def _load_function(reference: str, suite_directory: Path, source: bytes | None) -> tuple[UserFunction, str]:
    """Return the function and a digest of its code. `source` invalidates the cache after an edit."""
    function = UserFunction(reference, suite_directory)
    code = function.compute_code_digest()
    function.target = partial(call_catching_assertions, function.target)
    return function, code


def call_catching_assertions(target: Callable[[Any], Any], answer: Answer) -> Any:
    # An exception in a thread is reported only as text, so catch a failed `assert` inside the thread.
    try:
        return target(answer)
    except AssertionError as error:
        return _grade_assertion_error(error)


def _grade_assertion_error(error: AssertionError) -> Grade:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Grade.of(False, str(error) or f"{frame.line} ({Path(frame.filename).name}:{frame.lineno})")


_INLINE_DISPLAY_NAME = "the inline Python"
_DIGESTS: dict[Callable[..., Any], str] = {}


class PromptfooPythonCheck(PythonCheck, kw_only=True):
    """Grade with `function` or inline `code`, which takes promptfoo's `output` and `context`."""

    kind = "promptfoo-python"
    function: str = _INLINE_DISPLAY_NAME
    code: str | None = None
    threshold: float | None = None  # type: ignore[assignment]
    parse_json: bool = False

    def setup(self, suite_directory: Path) -> None:
        if (self.code is None) == (self.function == _INLINE_DISPLAY_NAME):
            raise ValueError("give either `function` or `code`.")
        target, self._digest = (
            _import_function(self.function, suite_directory)
            if self.code is None
            else (_compile_inline_function(self.code), "")
        )
        self._function = partial(
            run_in_thread, partial(call_catching_assertions, partial(self._call_target, target))
        )  # type: ignore[assignment]

    def _call_target(self, target: Callable[..., Any], answer: ConfiguredAnswer) -> Grade:
        output = get_output_value(answer)
        if self.parse_json and isinstance(output, str):
            with contextlib.suppress(ValueError):
                output = json.loads(output)
        result = target(output, build_check_context(answer) | {"config": answer.config})
        result = unwrap_numpy_scalar(asyncio.run(result) if inspect.iscoroutine(result) else result)
        if isinstance(result, str):
            with contextlib.suppress(ValueError):
                result = json.loads(result if result.startswith("{") else result.lower())
        if isinstance(result, bool):
            return Grade.of(result, "" if result else f"{self.function} returned False")
        if isinstance(result, int | float):
            return self._grade_number(result)
        return self._grade_fields(
            result if isinstance(result, Mapping) else getattr(result, "__dict__", {}), result
        )

    def _grade_number(self, number: float) -> Grade:
        grade = grade_number(number, self.function, self.threshold or 0)
        if self.threshold is None and number <= 0:
            return Grade(False, 0.0, f"{self.function} scored {number:g}", named_score=grade.named_score)
        return grade

    def _grade_fields(self, fields: Mapping[str, Any], result: Any) -> Grade:
        passed = unwrap_numpy_scalar(fields.get("pass", fields.get("pass_")))
        score = unwrap_numpy_scalar(fields.get("score", passed))
        if not isinstance(passed, bool) or not isinstance(score, int | float) or not math.isfinite(score):
            raise ValueError(f"expected a bool, a number, or `pass` with a `score`, not {result!r:.80}")
        passed = passed and (self.threshold is None or score >= self.threshold)
        reason = fields.get("reason") or ("" if passed else f"{self.function} did not pass")
        return Grade(passed, float(score if 0 <= score <= 1 else passed), str(reason))


def _import_function(reference: str, suite_directory: Path) -> tuple[Callable[..., Any], str]:
    function = VariadicFunction(reference, suite_directory)
    if function.target not in _DIGESTS:
        _DIGESTS[function.target] = function.compute_code_digest()
    return function.target, _DIGESTS[function.target]


@lru_cache(maxsize=4096)
def _compile_inline_function(code: str) -> Callable[..., Any]:
    """Compile `code` to a function. One line is an expression, and several lines are a function body."""
    lines = code.strip("\n")
    if "\n" not in lines and not lines.lstrip().startswith("return "):
        lines = f"return {lines.strip()}"
    namespace: dict[str, Any] = {"json": json, "math": math}
    try:
        exec(
            compile(f"def check(output, context):\n{textwrap.indent(lines, '    ')}", "inline", "exec"),
            namespace,
        )
    except SyntaxError as error:
        raise ValueError(f"the inline Python is not valid: {error.msg}.") from None
    check: Callable[..., Any] = namespace["check"]
    return check
