"""The check that runs JavaScript in `node`, with promptfoo's calling convention."""

import math
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from errorbar.checks.base import CheckError, Grade, Program, TimeoutSeconds
from errorbar.checks.promptfoo_values import build_check_context, get_output_value
from errorbar.checks.return_values import grade_number, serialize_answer
from errorbar.parsing.quoting import quote_text
from errorbar.processes.javascript import JavaScriptFunction
from errorbar.processes.node_pool import JavaScriptError
from errorbar.records.exchange import Answer

_RETURN_HINT = "Return a boolean, a finite number, or an object with `pass`"


class _JavaScriptResult(Struct):
    passed: bool = field(name="pass")
    score: float | UnsetType = UNSET
    reason: str | None = None


class JavaScriptCheck(Program, kw_only=True):
    """Grade with the JavaScript in `value`, inline or as `file://check.js:name`. Requires `node`."""

    kind = "javascript"
    value: str
    config: dict[str, Any] = field(default_factory=dict)
    threshold: float | None = None
    timeout_s: TimeoutSeconds = 60
    promptfoo_compat: bool = False

    def setup(self, suite_directory: Path) -> None:
        if not self.value.strip():
            raise ValueError("`value` is empty, so there is no code to run.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise ValueError("`threshold` must be a finite number.")
        self._display_name = quote_text(self.value.strip())
        self._function = JavaScriptFunction(self.value, suite_directory, "check")

    def resolved(self) -> dict[str, Any]:
        return {"code": self._function.file_digest} if self._function.file_digest else {}

    async def grade(self, answer: Answer) -> Grade:
        context = serialize_answer(answer) | {"config": self.config}
        output = context.pop("output")
        if self.promptfoo_compat:
            output, context = get_output_value(answer), context | build_check_context(answer)
        try:
            response = await self._function.call_async([output, context], self.timeout_s)
        except JavaScriptError as error:
            raise CheckError(f"{self._display_name}: {error}") from None
        try:
            return self._grade_result(msgspec.convert(response.result, bool | float | _JavaScriptResult))
        except msgspec.ValidationError:
            raise CheckError(
                f"{self._display_name} returned {response.display_value}. {_RETURN_HINT}."
            ) from None

    def _grade_result(self, result: bool | float | _JavaScriptResult) -> Grade:
        if isinstance(result, bool):
            result = _JavaScriptResult(result)
        elif isinstance(result, float):
            if self.threshold is not None:
                return grade_number(result, self._display_name, self.threshold)
            result = _JavaScriptResult(result > 0, result)
        score = result.score if result.score is not UNSET and 0 <= result.score <= 1 else float(result.passed)
        return Grade(
            result.passed,
            score,
            result.reason or ("" if result.passed else f"{self._display_name} did not pass"),
        )

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected {self._display_name} not to pass"
