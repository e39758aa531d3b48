"""Paths that select a value in a JSON response."""

import re
from typing import Any

_PATH_SEGMENT = re.compile(r"""\.([^.\[\]]+)|\[(-?[0-9]+)\]|\["([^"]*)"\]|\['([^']*)'\]""")


class JsonPath:
    """A path into JSON: dotted keys, `[0]` or `[-1]` indexes, `["a.b"]` quoted keys, and `$` for the root."""

    def __init__(self, source: str) -> None:
        self._source = source
        path = source.removeprefix("$") if re.match(r"\$($|[.\[])|\[", source) else f".{source}"
        if _PATH_SEGMENT.sub("", path):
            raise ValueError(f"{source!r} is not a path. Write it like data.choices[0].text.")
        self._segments = ["".join(groups) for groups in _PATH_SEGMENT.findall(path)]

    def find(self, value: Any) -> Any:
        """Return the value at this path in `value`. Raise `LookupError` if it is missing."""
        return self.find_with_ancestors(value)[-1]

    def find_with_ancestors(self, value: Any) -> list[Any]:
        """Return each value along this path, from the root to the one that `find` returns."""
        values = self.find_prefix(value)
        if len(values) <= len(self._segments):
            problem = _describe_missing_segment(values[-1], self._segments[len(values) - 1])
            raise LookupError(f"the response has no {self._source}: {problem}")
        return values

    def find_prefix(self, value: Any) -> list[Any]:
        """Return each value along this path, from the root until a segment is missing."""
        values = [value]
        for step in self._segments:
            try:
                value = value[int(step)] if isinstance(value, list) else value[step]
            except LookupError, TypeError, ValueError:
                break
            values.append(value)
        return values


def _describe_missing_segment(value: object, segment: str) -> str:
    if isinstance(value, dict):
        return f"{segment!r} is not among the keys {str(list(value)[:20])[:300]}"
    if isinstance(value, list):
        return f"{segment!r} is not in a list of {len(value)}"
    return f"cannot look up {segment!r} in {'null' if value is None else 'a scalar'}"
