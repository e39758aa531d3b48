"""Translate Python and JavaScript checks, and reject code that reads unsupported context keys."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import Struct

from errorbar.processes.javascript import JavaScriptFunction
from errorbar.providers.credentials import is_credential
from errorbar.suite.promptfoo.nodes import (
    ConfigNode,
    is_javascript_file,
    is_python_file,
    split_function_reference,
)
from errorbar.suite.promptfoo.nunjucks import (
    contains_credential,
    escape_templates,
    expand_env_references,
    translate_template,
    verify_rendering,
)
from errorbar.user_code.variadic import VariadicFunction

_UNSUPPORTED_CONTEXT_KEYS = ("provider", "logProbs", "trace")
_UNSUPPORTED_TEST_KEYS = ("metadata", "description", "assert", "options", "threshold")
_KEY_ACCESS = r"""\??(?:\.|\[["']|\.get\(\s*["'])"""
_PARSE_OUTPUT_STATEMENT = "try { output = JSON.parse(output) } catch {};"
_PARSE_OUTPUT_TRANSFORM = f"{_PARSE_OUTPUT_STATEMENT} output ?? 'null'"


class CodeCheckContext(Struct, frozen=True):
    """The properties of a config's providers and prompts that determine the arguments of code checks."""

    parses_json: bool
    """Whether promptfoo parses every provider's output, where errorbar keeps the text."""
    has_prompt_functions: bool
    tools: list[Any]
    """The tool definitions of the first provider that has any."""


def translate_transform(node: ConfigNode) -> str:
    code = node.get_text().strip()
    return expand_env_references(code, node) if node.is_file_reference else code


def translate_check_transforms(
    nodes: Iterable[ConfigNode | None], code_context: CodeCheckContext
) -> list[str]:
    """Return the native `promptfoo_transform` for the `nodes` that are set."""
    transforms = [escape_templates(translate_transform(node)) for node in nodes if node]
    return [_PARSE_OUTPUT_TRANSFORM, *transforms] if transforms and code_context.parses_json else transforms


def call_user_function(node: ConfigNode, reference: str, default_name: str, arguments: list[Any]) -> Any:
    """Call the JavaScript or Python function `reference` while the config loads, and return its value."""
    file, name = split_function_reference(reference)
    try:
        if is_javascript_file(file):
            source = f"file://{file}:{name}" if name else f"file://{file}"
            return JavaScriptFunction(source, node.context.directory, "data").call(arguments)
        function = VariadicFunction(f"{file}:{name or default_name}", node.context.directory)
        # In a thread, because an async function needs an event loop of its own.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function.call, arguments).result()
    except (Exception, SystemExit) as error:
        raise node.make_error(f"{file} failed: {str(error).rstrip('.') or type(error).__name__}.") from None


def reject_context_reads(code: str, names: Iterable[str], node: ConfigNode) -> None:
    """Raise `TranslationError` if `code` reads a context key in `names`.

    Code that reads a missing key with a default would silently reach a different verdict.
    """
    access_pattern = rf"""\b(?:context|ctx){_KEY_ACCESS}({"|".join(names)})\b"""
    if match := re.search(access_pattern, code):
        raise node.make_error(f"the code reads the context's {match[1]!r}, which errorbar does not provide.")
    test_keys = "|".join(_UNSUPPORTED_TEST_KEYS)
    test_pattern = rf"\b(?:context|ctx){_KEY_ACCESS}test\W{{0,12}}?{_KEY_ACCESS}({test_keys})\b"
    if match := re.search(test_pattern, code):
        raise node.make_error(
            f"the code reads the test's {match[1]!r}, and errorbar provides only its 'vars'."
        )


def _report_credentials(data: Any, node: ConfigNode, path: tuple[str | int, ...] = ()) -> None:
    """Report each credential in `data`. A check's `config` does not support `${NAME}` as a replacement."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            _report_credentials(value, node, (*path, key))
    elif isinstance(data, str) and path and contains_credential(path, data):
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(path[-1]))
        # An `answer_key` that contains prose is data, not a credential.
        if is_credential(name, in_body=True) or re.search(r"://|\d\S{8}|\S{8}\d", data):
            node.report_error(
                f"{path[-1]!r} in a check's config is a credential, and would be copied into the suite. "
                "Remove it, and have the code read it from the environment."
            )


def translate_code_check(
    kind: str,
    check: ConfigNode,
    variables: Mapping[str, Any],
    code_context: CodeCheckContext,
    *,
    is_transformed: bool,
) -> dict[str, Any]:
    node = check["value"]
    code = node.get_text()
    parses_json = code_context.parses_json and not is_transformed
    native: dict[str, Any]
    if node.is_file_reference:
        if not (is_python_file(code) if kind == "python" else is_javascript_file(code)):
            raise node.make_error(f"{code} is not a {kind} file.")
        file, function = split_function_reference(code)
        if not (node.context.directory / file).is_file():
            raise node.make_error(f"there is no file {file}.")
        native = {"function": f"{file}:{function or 'get_assert'}"} if kind == "python" else {"value": code}
        if kind == "javascript" and parses_json:
            native["promptfoo_transform"] = [_PARSE_OUTPUT_TRANSFORM]
        code = node.read_file_text(node.context.directory / file)
    else:
        verify_rendering(code, variables, node)
        native_code = translate_template(code, node).rstrip()
        if kind == "javascript" and parses_json:
            native_code = _PARSE_OUTPUT_STATEMENT + ("\n" if "\n" in native_code else " ") + native_code
        native = {"code" if kind == "python" else "value": native_code}
    unavailable_keys = ("prompt",) if code_context.has_prompt_functions else ()
    reject_context_reads(code, (*_UNSUPPORTED_CONTEXT_KEYS, *unavailable_keys), node)
    if kind == "javascript":
        native["promptfoo_compat"] = True
    if kind == "python" and parses_json:
        native["parse_json"] = True
    if check["config"]:
        native["config"] = escape_templates(check["config"].resolve_data())
        if check.context.for_export:
            _report_credentials(native["config"], check["config"])
    return native | ({"threshold": check["threshold"].get_number()} if check["threshold"] else {})
