"""Translate a promptfoo HTTP provider: its URL, headers, body and response transform."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from errorbar.parsing.text_values import parse_embedded_json
from errorbar.suite.promptfoo.code import translate_transform
from errorbar.suite.promptfoo.nodes import (
    ConfigNode,
    TranslationError,
)
from errorbar.suite.promptfoo.nunjucks import (
    TEMPLATE_TAG,
    map_strings,
    render_nunjucks,
    translate_setting,
    translate_template,
    verify_rendering,
)
from errorbar.suite.promptfoo.prompts import PromptfooPrompt
from errorbar.suite.promptfoo.template_parser import DUMP_TAG, ESCAPED_FIELD_TAG
from errorbar.suite.promptfoo.tests import PromptfooCase
from errorbar.templates import find_template_variables

_ENDPOINT_KEYS = (
    "url",
    "method",
    "headers",
    "body",
    "queryParams",
    "transformResponse",
    "responseParser",
    "maxRetries",
    "timeout",
    "maxConcurrency",
)
_ENDPOINT_HINTS = {
    "auth": "Send the credential in 'headers'.",
    "request": "Give 'url', 'method', 'headers' and 'body'.",
} | dict.fromkeys(
    (
        "multipart",
        "tools",
        "tool_choice",
        "session",
        "sessionParser",
        "transformRequest",
        "validateStatus",
        "signatureAuth",
        "tls",
    ),
    "",
)
_RESPONSE_PATH = re.compile(r"""json((?:\.[A-Za-z_]\w*|\[\d+\]|\["[^"]*"\]|\['[^']*'\])+)""")
_SINGLE_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_JSON_TEMPLATE_TOKEN = re.compile(rf"{TEMPLATE_TAG.pattern}|\\.|.", re.DOTALL)
_ENV_TAG = re.compile(r"\{\{\s*env\b")
_SAMPLE_PROMPT = ' A "sample" prompt \U0001f600\n'
"""A placeholder for the result of a prompt function, which is unknown before the run."""


def translate_endpoint(
    name: str, config: ConfigNode, prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]
) -> dict[str, Any]:
    config.report_unknown_keys(_ENDPOINT_KEYS, "http setting", _ENDPOINT_HINTS)

    def translate_field(text: str, node: ConfigNode) -> str:
        text = translate_setting(text, node)
        uses_prompt = "prompt" in find_template_variables(translate_template(text, node))
        for case in cases:
            for prompt_text in _render_prompts(prompts, case) if uses_prompt else [""]:
                verify_rendering(text, case.vars | {"prompt": prompt_text}, node)
        return translate_template(text, node)

    url = translate_field(config["url"].get_text(), config["url"]) if config["url"] else name
    native: dict[str, Any] = {"type": "http", "url": url}
    native["method"] = config["method"].get_text().upper() if config["method"] else "GET"
    for promptfoo_key, native_key in (("headers", "headers"), ("queryParams", "query")):
        if fields := config[promptfoo_key].get_fields():
            native[native_key] = {key: translate_field(node.get_text(), node) for key, node in fields.items()}
    if config["maxRetries"]:
        native["retries"] = config["maxRetries"].get_number()
    with config.context.collect_errors():
        native |= _translate_response_transform(config["transformResponse"] or config["responseParser"])

    node = config["body"]
    if bool(node) == (native["method"] == "GET"):
        raise config.make_error("give a 'body' with a 'method' such as POST, or 'method: GET' and no body.")
    if node:
        content_types = [
            value for key, value in native.get("headers", {}).items() if key.lower() == "content-type"
        ]
        content_type = content_types[0].lower() if content_types else ""
        body = _read_request_body(node, content_type)
        is_text = isinstance(body, str)
        if is_text and "json" in content_type:
            body = _escape_json_values(body, node, prompts, cases)
        native["body"] = map_strings(
            body,
            lambda text: (
                (not is_text and _translate_single_variable(text, node, prompts, cases))
                or translate_field(text, node)
            ),
        )
    if "prompt" in find_template_variables(native) and any(prompt.messages for prompt in prompts):
        raise config.make_error(
            "a chat can be sent only as a whole field of the body, and with no text prompts."
        )
    return native


def _render_prompts(prompts: Sequence[PromptfooPrompt], case: PromptfooCase) -> list[str]:
    """Return the values of `prompt` in a request for `case`. `validate_prompt` reports invalid prompts."""
    texts = []
    for prompt in prompts:
        with contextlib.suppress(TranslationError):
            texts.append(render_nunjucks(prompt.text or _SAMPLE_PROMPT, case.vars, prompt.node)[0])
    return texts


def _translate_response_transform(node: ConfigNode) -> dict[str, Any]:
    if not node:
        return {}
    code = node.get_text().strip().removesuffix(";").replace("?.[", "[").replace("?.", ".")
    if path := _RESPONSE_PATH.fullmatch(code):
        return {"output": path[1].removeprefix(".")}
    return {} if code == "text" else {"response_parser": translate_transform(node), "stream": False}


def _read_request_body(node: ConfigNode, content_type: str) -> Any:
    body = node.resolve_data(load_files=True)
    if isinstance(body, str) and "json" not in content_type:
        if not content_type or "form" in content_type:
            raise node.make_error(
                "a form body is not supported. Import the config, and write it as a mapping."
            )
        return body
    return map_strings(body, parse_embedded_json)


def _escape_json_values(
    template: str, node: ConfigNode, prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]
) -> str:
    """Return `template`, which is JSON once rendered, with each value inside a JSON string escaped."""
    parts, is_in_string = [], False
    for token in _JSON_TEMPLATE_TOKEN.findall(template):
        is_in_string ^= token == '"'
        is_value = is_in_string and token.startswith("{{") and not _ENV_TAG.match(token)
        parts.append(f"{{% set field %}}{token}{{% endset %}}{ESCAPED_FIELD_TAG}" if is_value else token)
    escaped = "".join(parts)
    for case in cases:
        for prompt_text in (
            _render_prompts(prompts, case) if "prompt" in find_template_variables(template) else [""]
        ):
            rendered = render_nunjucks(
                translate_setting(escaped, node), case.vars | {"prompt": prompt_text}, node
            )[0]
            if isinstance(parse_embedded_json(rendered), str):
                raise node.make_error(f"the body is not valid JSON for the test at {case.node.location}.")
    node.context.lenient_templates.add(translate_setting(escaped, node))
    return escaped


def _translate_single_variable(
    text: str, node: ConfigNode, prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]
) -> str | None:
    """Translate a body field that is a single variable, or return `None` if it needs no special case.

    errorbar preserves the variable's type, whereas promptfoo sends text or parsed JSON.
    """
    if dump_match := DUMP_TAG.fullmatch(text):
        is_data = all(isinstance(case.vars.get(dump_match[1]), dict | list) for case in cases)
        return f"{{{{ {dump_match[1]} }}}}" if is_data else None
    if not (variable_match := _SINGLE_VARIABLE.fullmatch(text)):
        return None
    if variable_match[1] == "prompt":
        are_chats = prompts and all(prompt.messages for prompt in prompts)
        return "{{ messages }}" if are_chats and not any("messages" in case.vars for case in cases) else None
    values = [case.vars.get(variable_match[1], "") for case in cases]
    if any(isinstance(value, str) and parse_embedded_json(value) is not value for value in values):
        raise node.make_error(
            f"{variable_match[1]!r} contains JSON text. "
            f"Write it as data, and send '{variable_match[1]} | dump'."
        )
    if any(isinstance(value, dict | list) for value in values) or all(
        isinstance(value, str) for value in values
    ):
        return None
    for case in cases:
        verify_rendering(text, case.vars, node)
    return f"{{{{ ({variable_match[1]}) }}}}"
