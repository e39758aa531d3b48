"""Translate Nunjucks templates to MiniJinja, and reject those that the two render differently."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from errorbar.parsing.location import SourceLocation
from errorbar.suite.promptfoo.javascript_values import UnsupportedTemplateError
from errorbar.suite.promptfoo.nodes import ConfigNode
from errorbar.suite.promptfoo.template_interpreter import NunjucksInterpreter
from errorbar.suite.promptfoo.template_parser import DUMP_TAG, parse_template
from errorbar.suite.secrets import SecretRegistry
from errorbar.templates import NUNJUCKS_MARKER, OBJECT_TEXT, is_template, render_template

TEMPLATE_TAG = re.compile(r"\{%-?\s*raw\s*-?%\}.*?\{%-?\s*endraw\s*-?%\}|\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)

# Inside a list, any value is written as compact JSON, as JSON.stringify does.
_DUMP_REPLACEMENT = r"{% set dumped %}{{ [\1] }}{% endset %}{{ dumped[1:-1] }}"
_ENV_REFERENCE = re.compile(
    r"""\{\{\s*env(?:\.(\w+)|\[["'](\w+)["']\])\s*"""
    r"""(?:(?:\|\s*default\(|or\s)\s*["']([^"'}]*)["'](?:\s*,\s*true)?\s*\)?\s*)?\}\}"""
)
_PLAIN_DEFAULT = re.compile(r"""["']\s*\)\s*\}\}$""")
_MIN_CREDENTIAL_LENGTH = 12
"""Shorter values are placeholders for servers that require no key."""


def map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def escape_templates(value: Any) -> Any:
    """Escape the template delimiters in `value`, so that rendering returns the original text."""
    return map_strings(
        value, lambda text: re.sub(r"\{[{%#]", r'{{ "\g<0>" }}', text) if is_template(text) else text
    )


def translate_setting(value: Any, node: ConfigNode) -> Any:
    """Translate `{{ env.X }}` in a provider setting to `${X}`, which is substituted at run time."""

    def format_reference(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return node.context.env.get(name) or (
            f"${{{name}}}" if match[3] is None else f"${{{name}:-{match[3]}}}"
        )

    return map_strings(
        value, lambda text: _ENV_REFERENCE.sub(format_reference, re.sub(r"\$(?=\{[A-Za-z_])", "$$", text))
    )


def is_credential_variable(variable: str, value: str) -> bool:
    return SecretRegistry({variable: value}).redact_text(value) != value


def contains_credential(path: tuple[str | int, ...], value: str) -> bool:
    """Return whether `value`, the setting at `path`, contains a literal credential."""
    literal_text = re.sub(r"\$\{\w+\}", "", value)
    if len(literal_text) < _MIN_CREDENTIAL_LENGTH:
        return False
    secrets = SecretRegistry({})
    secrets.resolve_variables(literal_text.replace("${", ""), SourceLocation("", path=path))
    return secrets.redact_text(literal_text) != literal_text


def expand_env_references(text: str, node: ConfigNode, escape: Callable[[str], str] = str) -> str:
    """Substitute `{{ env.X }}` in a prompt, var, path or check, which have no run-time substitution."""

    def resolve_variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        resolved: str | None = node.context.env.get(name, f"${{{name}}}")
        if resolved and "${" in resolved:
            if node.context.for_export or name in node.context.env:
                raise node.make_error(f"env.{name} would be hard-coded into the suite. Make it a var.")
            resolved = os.environ.get(name)
            # Without its second argument, `default` keeps an empty value.
            if not resolved and (resolved is None or not _PLAIN_DEFAULT.search(match[0])):
                resolved = match[3]
        if resolved is None:
            raise node.make_error(f"the environment variable {name} is not set.")
        if is_credential_variable(name, resolved):
            raise node.make_error(
                f"env.{name} is a credential, and only a provider's settings may contain one."
            )
        return escape(resolved)

    return _ENV_REFERENCE.sub(resolve_variable, text) if "env" in text else text


def translate_template(text: str, node: ConfigNode) -> str:
    """Translate `text` to MiniJinja. `render_verified` checks the result with a case's variables."""
    if "{" not in text and "#}" not in text:
        return text
    source = _substitute_env(text, node)
    try:
        parse_template(source)
    except UnsupportedTemplateError as error:
        raise node.make_error(str(error)) from None
    source = TEMPLATE_TAG.sub(
        lambda tag: DUMP_TAG.sub(_DUMP_REPLACEMENT, tag[0]) if tag[0].startswith("{{") else tag[0], source
    )
    # Text with no tag is not rendered, so its comments must be removed here.
    if not is_template(source):
        return re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)
    return NUNJUCKS_MARKER + source if text in node.context.lenient_templates else source


def _substitute_env(text: str, node: ConfigNode) -> str:
    """Substitute `{{ env.X }}` in `text`, except inside `raw` blocks."""
    if "env" not in text:
        return text
    return TEMPLATE_TAG.sub(
        lambda tag: (
            expand_env_references(tag[0], node, escape_templates) if tag[0].startswith("{{") else tag[0]
        ),
        text,
    )


def render_verified(text: str, variables: Mapping[str, Any], node: ConfigNode) -> str:
    """Render the translation of `text`. Raise `TranslationError` if the Nunjucks output differs.

    A template that needs `NUNJUCKS_MARKER` for `variables` has it in every later translation.
    """
    expected, hints = render_nunjucks(text, variables, node)
    with contextlib.suppress(ValueError, TypeError):
        if render_template(translate_template(text, node), variables) == expected:
            return expected
    node.context.lenient_templates.add(text)
    try:
        actual = render_template(translate_template(text, node), variables)
    except (ValueError, TypeError) as error:
        raise node.make_error(f"the template would not render as it does in promptfoo: {error}") from None
    if actual != expected:
        pairs = enumerate(itertools.zip_longest(actual, expected))
        start = max(
            0,
            next(
                index
                for index, (actual_character, expected_character) in pairs
                if actual_character != expected_character
            )
            - 10,
        )
        excerpt = slice(start, start + 40)
        cause = " ".join(hints) or f"promptfoo gives {expected[excerpt]!r}, and errorbar {actual[excerpt]!r}."
        raise node.make_error(f"the template {text[:60]!r} would not render as it does in promptfoo. {cause}")
    return actual


def render_nunjucks(text: str, variables: Mapping[str, Any], node: ConfigNode) -> tuple[str, list[str]]:
    """Return the Nunjucks output for `text`, and hints on constructs that differ in MiniJinja."""
    interpreter = NunjucksInterpreter(variables)
    try:
        rendered = interpreter.render_template(_substitute_env(text, node))
    except UnsupportedTemplateError as error:
        raise node.make_error(str(error)) from None
    for name in sorted(interpreter.undefined_names):
        node.report_warning(f"the variable {name!r} is undefined in some tests, and renders empty.")
    if OBJECT_TEXT in rendered:
        node.report_warning(
            f"a mapping renders as {OBJECT_TEXT}, as in promptfoo. Name a key, or use '| dump'."
        )
    return rendered, list(interpreter.hints)


def verify_rendering(text: str, variables: Mapping[str, Any], node: ConfigNode) -> None:
    """Raise `TranslationError` unless the translation of `text` renders as `text` does in Nunjucks."""
    if "{" in text:
        render_verified(text, variables, node)
