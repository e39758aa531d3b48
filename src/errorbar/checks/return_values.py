"""The arguments passed to a user's grading code, and conversion of its return value to a grade."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from errorbar.checks.base import ROUNDING_TOLERANCE, Grade, UnitInterval
from errorbar.parsing.text_values import convert_to_json_data
from errorbar.records.exchange import Answer, NamedScore


def serialize_answer(answer: Answer) -> dict[str, Any]:
    """Return `answer` as JSON data, with its text under `output`."""
    data: dict[str, Any] = convert_to_json_data(answer)
    del data["stop"], data["metadata"]
    return {"output": data.pop("text")} | data


class _ReturnedGrade(Struct, forbid_unknown_fields=True):
    passed: bool | UnsetType = field(default=UNSET, name="pass")
    score: UnitInterval | UnsetType = UNSET
    reason: str | None = None


def convert_return_value(return_value: Any, display_name: str, threshold: float) -> Grade:
    """Convert a bool, score, `Grade` or mapping to a grade, or raise `ValueError` or `ValidationError`."""
    if isinstance(return_value, Grade):
        return_value = {
            "pass": return_value.passed,
            "score": return_value.score,
            "reason": return_value.reason,
        }
    elif not isinstance(return_value, Mapping):
        return_value = {
            "pass" if isinstance(unwrap_numpy_scalar(return_value), bool) else "score": return_value
        }
    result = msgspec.convert(
        {key: unwrap_numpy_scalar(value) for key, value in return_value.items()}, _ReturnedGrade
    )
    if result.passed is not UNSET:
        score = float(result.passed) if result.score is UNSET else result.score
        grade = Grade(result.passed, score, "" if result.passed else f"{display_name} did not pass")
        if result.score is not UNSET:
            grade = replace(grade, named_score=NamedScore("", score, "higher"))
    elif result.score is UNSET:
        raise ValueError("the result has no verdict (`pass` or `score`)")
    else:
        grade = grade_number(result.score, display_name, threshold)
    return replace(grade, reason=result.reason or grade.reason)


def grade_number(number: float, display_name: str, threshold: float) -> Grade:
    """Compare `number` with `threshold`. If either is outside 0 to 1, the score is 0 or 1."""
    if not math.isfinite(number):
        raise ValueError(f"the score {number} is not a finite number")
    passed = number >= threshold - ROUNDING_TOLERANCE
    score = float(number if 0 <= number <= 1 and 0 <= threshold <= 1 else passed)
    reason = "" if passed else f"{display_name} scored {number:g}, under {threshold:g}"
    return Grade(passed, score, reason, named_score=NamedScore("", float(number), "higher"))


def unwrap_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, such as the result of a comparison, to its Python equivalent."""
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
