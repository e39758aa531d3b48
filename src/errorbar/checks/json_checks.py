"""Checks that the output is JSON or contains JSON."""

from pathlib import Path
from typing import Any

import msgspec

from errorbar.checks.base import PASSED, Grade, Rule
from errorbar.parsing.quoting import quote_text
from errorbar.parsing.text_values import find_json_candidates, parse_json
from errorbar.records.exchange import Answer
lazy from errorbar.checks.json_schema import CompiledSchema, compile_schema


class _JsonCheck(Rule, kw_only=True):
    schema: dict[str, Any] | str | None = None
    value: dict[str, Any] | str | None = None

    def setup(self, suite_directory: Path) -> None:
        if self.schema is not None and self.value is not None:
            raise ValueError("`value` is an alias of `schema`. Set only one.")
        schema = self.value if self.schema is None else self.schema
        self._schema: CompiledSchema | None = None
        if schema is not None:
            self._schema = compile_schema(_read_schema_source(schema, suite_directory))

    def resolved(self) -> dict[str, Any]:
        return {"schema": self._schema.digest} if self._schema else {}

    def _find_validation_error(self, text: str) -> str:
        """Return the reason that `text` is not JSON or violates the schema, or "" if it is valid."""
        try:
            data = parse_json(text)
        except ValueError as error:
            return f"expected JSON, found {quote_text(text)}: {error}"
        violation = self._schema.find_validation_error(data) if self._schema else ""
        return violation and f"the JSON breaks the schema {violation}"

    def _describe_expected(self) -> str:
        return "JSON that fits the schema" if self._schema else "JSON"


def _read_schema_source(schema: dict[str, Any] | str, suite_directory: Path) -> str:
    if isinstance(schema, dict):
        return msgspec.json.encode(schema).decode()
    if not schema.startswith("file://"):
        return schema
    path = suite_directory / schema.removeprefix("file://")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the schema {schema}: {error}.") from None


class IsJsonCheck(_JsonCheck, kw_only=True):
    """Pass if the entire output is JSON that is valid against the optional `schema`."""

    kind = "is-json"

    def grade(self, answer: Answer) -> Grade:
        validation_error = self._find_validation_error(answer.text)
        return Grade.of(not validation_error, validation_error)

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected anything but {self._describe_expected()}"


class ContainsJsonCheck(_JsonCheck, kw_only=True):
    """Pass if the output contains a JSON object or array that is valid against the optional `schema`."""

    kind = "contains-json"

    def grade(self, answer: Answer) -> Grade:
        json_texts = dict.fromkeys(find_json_candidates(answer.text))
        if not json_texts:
            return Grade.of(False, "expected to find a JSON object or array")
        if not all(map(self._find_validation_error, json_texts)):
            return PASSED
        return Grade.of(False, self._find_validation_error(max(json_texts, key=len)))

    def explain_negated_failure(self, answer: Answer) -> str:
        json_text = next(
            text for text in find_json_candidates(answer.text) if not self._find_validation_error(text)
        )
        return f"expected not to find {self._describe_expected()}, found {quote_text(json_text)}"
