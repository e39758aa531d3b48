"""Compare two JSON values and describe the first difference."""

from typing import Any

from errorbar.checks.normalization import Normalizer, normalize_text
from errorbar.parsing.quoting import format_json_excerpt, quote_text
from errorbar.parsing.text_values import CellText, parse_cell


def find_json_difference(
    expected: Any,
    actual: Any,
    *,
    ignore_case: bool = False,
    subset: bool = False,
    normalize: Normalizer = normalize_text,
) -> str:
    """Describe the first difference, or return "". With `subset`, `actual` may have extra keys."""

    def compare_values(path: str, expected: Any, actual: Any) -> str:
        if isinstance(expected, CellText) and not isinstance(actual, str):
            expected = parse_cell(expected)
        if isinstance(expected, dict) and isinstance(actual, dict):
            if (
                mismatched_keys := expected.keys() - actual.keys()
                if subset
                else expected.keys() ^ actual.keys()
            ):
                key = min(mismatched_keys)
                return f"expected {'the' if key in expected else 'no'} key {quote_text(key)} at {path}"
            return next(
                filter(
                    None, (compare_values(f"{path}.{key}", expected[key], actual[key]) for key in expected)
                ),
                "",
            )
        if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
            return next(
                filter(
                    None, (compare_values(f"{path}[{i}]", item, actual[i]) for i, item in enumerate(expected))
                ),
                "",
            )
        if isinstance(expected, str) and isinstance(actual, str):
            is_equal = normalize(expected, ignore_case) == normalize(actual, ignore_case)
        else:
            is_equal = expected == actual and isinstance(expected, bool) == isinstance(actual, bool)
        return (
            ""
            if is_equal
            else f"expected {format_json_excerpt(expected)} at {path}, found {format_json_excerpt(actual)}"
        )

    return compare_values("$", expected, actual)
