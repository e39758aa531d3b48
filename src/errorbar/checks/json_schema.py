"""Compile a JSON Schema and validate data against it. Remote references are never fetched."""

from collections.abc import Iterator
from datetime import datetime, time
from functools import cache, lru_cache, partial
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry, Resource, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from errorbar.checks.patterns import TimeLimitedPattern
from errorbar.parsing.quoting import quote_text
from errorbar.parsing.text_values import parse_json
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.truncation import truncate_text


def _has_timezone(temporal_type: Any, text: object) -> bool:
    return (
        not isinstance(text, str)
        or msgspec.convert(text, Annotated[temporal_type, msgspec.Meta(tz=True)]) is not None
    )


def _is_uri(text: object) -> bool:
    return not isinstance(text, str) or (bool(urlsplit(text).scheme) and text.split() == [text])


# jsonschema checks its other formats only if optional packages are installed.
_FORMAT_CHECKER = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_FORMAT_CHECKER.checks("date-time", msgspec.ValidationError)(partial(_has_timezone, datetime))
_FORMAT_CHECKER.checks("time", msgspec.ValidationError)(partial(_has_timezone, time))
_FORMAT_CHECKER.checks("uri", ValueError)(_is_uri)


class CompiledSchema:
    """A validated JSON Schema, with its digest and its validator."""

    def __init__(self, source: str) -> None:
        """Raise `ValueError` unless `source` is a valid, self-contained schema with a constraint."""
        try:
            schema = parse_json(source)
        except ValueError as error:
            raise ValueError(f"the schema is not JSON: {error}.") from None
        if not isinstance(schema, dict):
            raise ValueError("the schema must be a JSON object.")
        self.digest = compute_digest(encode_canonical_json(schema))
        draft = _select_draft(schema)
        if not schema.keys() & draft.VALIDATORS.keys():
            raise ValueError(
                "the schema has no keyword such as `type` or `required`, so it accepts any JSON."
            )
        specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        _validate_schema(draft, schema)
        root = specification.create_resource(schema)
        _validate_references(root, Registry().resolver_with_root(root), draft, specification, set())
        # With `$schema` left in, a reference to the root would switch back to the validator without timeouts.
        schema.pop("$schema", None)
        self._validator = _add_pattern_timeouts(draft)(
            schema, registry=Registry(), format_checker=_FORMAT_CHECKER
        )

    def find_validation_error(self, data: Any) -> str:
        """Return the most relevant validation error for `data`, or "" if it is valid."""
        error = best_match(self._validator.iter_errors(data))
        return "" if error is None else _describe_error(error)


compile_schema = lru_cache(maxsize=1024)(CompiledSchema)


def _select_draft(schema: dict[str, Any]) -> Any:
    if "$schema" not in schema:
        return Draft202012Validator
    unknown: Any = None
    if isinstance(schema["$schema"], str) and (draft := validators.validator_for(schema, default=unknown)):
        return draft
    raise ValueError(f"`$schema` names no known draft: {schema['$schema']!r}. Omit it for draft 2020-12.")


def _validate_schema(draft: Any, schema: Any) -> None:
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the schema is not valid {_describe_error(error)}.") from None


def _validate_references(
    resource: Resource[Any], resolver: Any, draft: Any, specification: Specification[Any], seen: set[int]
) -> None:
    """Resolve every reference at load time, so that a broken one fails before any paid model call."""
    if not isinstance(resource.contents, dict) or id(resource.contents) in seen:
        return
    seen.add(id(resource.contents))
    for subresource in resource.subresources():
        _validate_references(subresource, resolver.in_subresource(subresource), draft, specification, seen)
    for keyword in ("$ref", "$dynamicRef"):
        if (reference := resource.contents.get(keyword)) is None:
            continue
        try:
            target = resolver.lookup(str(reference))
        except Unresolvable:
            raise ValueError(
                f"cannot resolve {keyword} {reference!r}. Only references within the schema are followed."
            ) from None
        if id(target.contents) not in seen:
            _validate_schema(draft, target.contents)
            subresource = specification.create_resource(target.contents)
            _validate_references(subresource, target.resolver, draft, specification, seen)


@cache
def _add_pattern_timeouts(draft: Any) -> Any:
    def validate_pattern(
        validator: Any, source: str, instance: Any, schema: Any
    ) -> Iterator[ValidationError]:
        if source and isinstance(instance, str) and not TimeLimitedPattern(source).find(instance):
            yield ValidationError(f"{quote_text(instance)} does not match {quote_text(source)}")

    def validate_pattern_properties(
        validator: Any, patterns: Any, instance: Any, schema: Any
    ) -> Iterator[ValidationError]:
        for source, subschema in patterns.items():
            for key in _find_matching_keys(source, instance):
                yield from validator.descend(instance[key], subschema, path=key, schema_path=source)

    def validate_additional_properties(
        validator: Any, allowed: Any, instance: Any, schema: Any
    ) -> Iterator[ValidationError]:
        matched: dict[str, Any] = {
            key: {}
            for source in schema.get("patternProperties", ())
            for key in _find_matching_keys(source, instance)
        }
        expanded_schema = {"properties": schema.get("properties", {}) | matched}
        yield from draft.VALIDATORS["additionalProperties"](validator, allowed, instance, expanded_schema)

    keyword_validators = {
        "pattern": validate_pattern,
        "patternProperties": validate_pattern_properties,
        "additionalProperties": validate_additional_properties,
    }
    return validators.extend(draft, keyword_validators)  # type: ignore[no-untyped-call]


def _find_matching_keys(source: str, instance: Any) -> list[str]:
    keys = instance if isinstance(instance, dict) else ()
    return [key for key in keys if not source or TimeLimitedPattern(source).find(key)]


def _describe_error(error: ValidationError | SchemaError) -> str:
    # The message starts with the entire invalid value, so truncating it would drop the explanation.
    value = repr(error.instance)
    message = error.message.replace(value, truncate_text(value, 80), 1)
    return f"at {error.json_path}: {truncate_text(message, 240)}"
