"""Render a suite's templates. Substituted values are never themselves rendered as templates."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import minijinja
import msgspec

from errorbar.errors import format_suggestion

MAX_STEPS = 5_000_000
"""MiniJinja also consumes fuel for the size of each value it builds, so this bounds memory too."""
MAX_CHARACTERS = 64_000_000
NUNJUCKS_MARKER = "{# nunjucks #}"
"""In a template that starts with this, an undefined variable is empty and a list is joined with commas."""
OBJECT_TEXT = "[object Object]"
"""The text of a mapping in JavaScript, and in a template with `NUNJUCKS_MARKER`."""
_TOO_LONG_MESSAGE = f"the template renders more than {MAX_CHARACTERS:,} characters"
_ONE_VARIABLE = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}")
_ANY_TAG = re.compile(r"\{[{%#]")


def format_as_text(value: Any) -> str:
    """Return a string unchanged, an empty string for `None`, and JSON for any other `value`."""
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.encode(value).decode()


def _finalize_value(value: Any) -> Any:
    # minijinja passes 1.0 as 1, so numbers keep its own formatting.
    return NotImplemented if type(value) in (str, int, float) else format_as_text(value)


def _format_nunjucks_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_nunjucks_value, value))
    return OBJECT_TEXT if isinstance(value, dict) else format_as_text(value)


def _finalize_nunjucks_value(value: Any) -> Any:
    return _format_nunjucks_value(value) if isinstance(value, list | dict) else _finalize_value(value)


_ENVIRONMENT_SETTINGS: dict[str, Any] = {
    "fuel": MAX_STEPS,
    "keep_trailing_newline": True,
    "auto_escape_callback": lambda _: False,
    "filters": {
        "regex_escape": lambda value: re.escape(format_as_text(value)),
        "json_escape": lambda value: msgspec.json.encode(format_as_text(value)).decode()[1:-1],
    },
}
_ENVIRONMENT = minijinja.Environment(
    undefined_behavior="strict", finalizer=_finalize_value, **_ENVIRONMENT_SETTINGS
)
_NUNJUCKS_ENVIRONMENT = minijinja.Environment(
    undefined_behavior="chainable", finalizer=_finalize_nunjucks_value, **_ENVIRONMENT_SETTINGS
)


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    """Render `source`. Raise `ValueError` if it is malformed or uses an undefined variable."""
    if not is_template(source):
        return source
    if segments := _split_simple_template(source):
        values = [variables.get(name) for name in segments[1::2]]
        if set(map(type, values)) == {str}:
            parts: list[Any] = [*segments]
            parts[1::2] = values
            if sum(map(len, parts)) > MAX_CHARACTERS:
                raise ValueError(_TOO_LONG_MESSAGE)
            return "".join(parts)
    environment = _NUNJUCKS_ENVIRONMENT if source.startswith(NUNJUCKS_MARKER) else _ENVIRONMENT
    try:
        text = environment.render_template(_register_template(source), **variables)
    except minijinja.TemplateError as error:
        raise ValueError(_format_render_error(error, source, variables)) from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(_TOO_LONG_MESSAGE)
    return text


def render_nested_templates(structure: Any, variables: Mapping[str, Any]) -> Any:
    """Render every string in `structure`. A string that is only `{{ name }}` keeps the variable's type."""
    if isinstance(structure, str):
        if not is_template(structure):
            return structure
        if (match := _ONE_VARIABLE.fullmatch(structure)) and match[1] in variables:
            return variables[match[1]]
        return render_template(structure, variables)
    if isinstance(structure, dict):
        return {key: render_nested_templates(value, variables) for key, value in structure.items()}
    if isinstance(structure, list):
        return [render_nested_templates(value, variables) for value in structure]
    return structure


def find_template_variables(structure: Any) -> Iterator[str]:
    """Yield the variable names that the templates in `structure` use, skipping malformed templates."""
    if isinstance(structure, dict | list):
        for value in structure.values() if isinstance(structure, dict) else structure:
            yield from find_template_variables(value)
    elif isinstance(structure, str) and is_template(structure):
        yield from _find_undeclared_variables(structure)


def find_expression_variables(source: str) -> frozenset[str]:
    """Return the variable names in the expression `source`. Raise `ValueError` for a syntax error."""
    try:
        _ENVIRONMENT.eval_expr(source)
    except minijinja.TemplateError as error:
        # No variables are passed, so errors other than syntax errors are expected.
        if error.kind == "SyntaxError":
            raise ValueError(
                f"cannot parse the expression {source[:60]!r}: {_get_error_detail(error)}."
            ) from None
    return _find_undeclared_variables(f"{{{{ ({source}) }}}}") - _ENVIRONMENT.globals.keys()


def evaluate_expression(source: str, variables: Mapping[str, Any]) -> Any:
    """Evaluate the expression `source`, written without braces. Raise `ValueError` on failure."""
    try:
        return _ENVIRONMENT.eval_expr(source, **variables)
    except minijinja.TemplateError as error:
        raise ValueError(_get_error_detail(error)) from None


@lru_cache(maxsize=1024)
def _split_simple_template(source: str) -> tuple[str, ...] | None:
    """Split `source` into alternating literals and variable names, or return `None` if it has other syntax.

    Most templates only substitute variables, and joining strings is much faster than rendering.
    """
    segments = tuple(_ONE_VARIABLE.split(source))
    is_simple = not any(_ANY_TAG.search(text + "{") for text in segments[::2])
    return segments if is_simple and _find_undeclared_variables(source) == set(segments[1::2]) else None


@lru_cache(maxsize=1024)
def _find_undeclared_variables(source: str) -> frozenset[str]:
    try:
        return frozenset(_ENVIRONMENT.undeclared_variables_in_str(source))
    except minijinja.TemplateError:
        return frozenset()


_NAMES: dict[str, str] = {}
_SOURCES: dict[str, str] = {}
_ENVIRONMENT.loader = _NUNJUCKS_ENVIRONMENT.loader = _SOURCES.get


def _register_template(source: str) -> str:
    """Register `source` with the loader, so that it is compiled once, and return its template name."""
    name = _NAMES.get(source)
    if name is None:
        name = _NAMES[source] = str(len(_NAMES))
        _SOURCES[name] = source
    return name


def _format_render_error(error: minijinja.TemplateError, source: str, variables: Mapping[str, Any]) -> str:
    missing = sorted(_find_undeclared_variables(source) - variables.keys() - _ENVIRONMENT.globals.keys())
    if error.kind == "UndefinedError" and missing:
        return f"undefined variable {missing[0]!r}. {format_suggestion(missing[0], variables)}"
    hint = ""
    if error.kind == "SyntaxError":
        hint = " To keep braces as text, wrap them in {% raw %}...{% endraw %}."
    return f"cannot render the template {source[:60]!r}: {_get_error_detail(error)}.{hint}"


def _get_error_detail(error: minijinja.TemplateError) -> str:
    if error.kind == "OutOfFuel":
        return f"it takes more than {MAX_STEPS:,} steps, counting long strings as several steps"
    return error.detail or error.message.partition(" (in ")[0]
