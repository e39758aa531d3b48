"""Translate promptfoo's assertions, with their regular expressions, into native checks."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from errorbar.parsing import yaml_files
from errorbar.suite.cases import NEGATION_PREFIX
from errorbar.suite.promptfoo.code import CodeCheckContext, translate_check_transforms, translate_code_check
from errorbar.suite.promptfoo.nodes import ConfigNode
from errorbar.suite.promptfoo.nunjucks import (
    TEMPLATE_TAG,
    escape_templates,
    render_nunjucks,
    translate_template,
    verify_rendering,
)
from errorbar.suite.promptfoo.tests import TEST_KEY_HINTS, PromptfooCase, split_comma_separated
from errorbar.templates import is_template

_LIST_TYPES = ("contains-any", "contains-all", "icontains-any", "icontains-all")
_TEXT_TYPES = (
    "equals",
    "contains",
    "icontains",
    "starts-with",
    "regex",
    "is-json",
    "contains-json",
    *_LIST_TYPES,
)
_OTHER_SHARED_TYPES = (
    "levenshtein",
    "rouge-l",
    "similar",
    "cost",
    "latency",
    "javascript",
    "llm-rubric",
    "factuality",
)
_NATIVE_TYPES = {name: name for name in (*_TEXT_TYPES, *_OTHER_SHARED_TYPES)} | {
    "python": "promptfoo-python",
    "word-count": "length",
    "similar:cosine": "similar",
    "model-graded-closedqa": "llm-rubric",
    "model-graded-factuality": "factuality",
    "context-faithfulness": "faithfulness",
    "answer-relevance": "relevance",
    "is-refusal": "refusal",
    "g-eval": "llm-rubric",
    "is-valid-openai-tools-call": "is-json",
}
_COMPAT_TYPES = {*_TEXT_TYPES, "levenshtein", "rouge-l", "length", "faithfulness"} - {
    "is-json",
    "contains-json",
}
"""Native checks that normalize or read more than promptfoo's, unless `promptfoo_compat` is set."""
JUDGE_ROLES = dict.fromkeys(("llm-rubric", "factuality", "faithfulness", "relevance", "refusal"), "grader")
JUDGE_ROLES["similar"] = "embedder"

_ASSERTION_KEYS = (
    "transform",
    "type",
    "value",
    "threshold",
    "weight",
    "metric",
    "provider",
    "config",
    "description",
)
_REPLACEMENT_HINTS = {
    "select-best": "The native 'pairwise' compares two answers.",
    "context-recall": "See the native retrieval checks.",
    "context-relevance": "See the native retrieval checks.",
    "tool-call-f1": "See the native 'tool-calls'.",
}
# promptfoo searches only for objects, so a citation such as [1] does not count as JSON.
_CONTAINS_OBJECT_SCHEMA = {"type": ["object", "array"], "contains": {"type": "object"}}
_DRAFT_7 = "http://json-schema.org/draft-07/schema#"

_G_EVAL_THRESHOLD = 0.7
_PARSE_TOOL_CALLS_TRANSFORM = (
    "const calls = output.tool_calls ?? output\n"
    "const parse = (text) => { try { return JSON.parse(text) } catch { return null } }\n"
    "if (!Array.isArray(calls)) return false\n"
    "return calls.map((call) => ({ name: call.function?.name, arguments: parse(call.function?.arguments) }))"
)

TranslatedCheck = tuple[dict[str, Any], ConfigNode]


def translate_checks(
    checks: list[ConfigNode], case: PromptfooCase, code_context: CodeCheckContext
) -> Iterator[TranslatedCheck]:
    for check in checks:
        with check.context.collect_errors():
            if check["type"].value != "assert-set":
                yield _translate_check(check, case, code_context), check
                continue
            check.report_unknown_keys(
                ("type", "assert", "description", "metric"),
                "assert-set key",
                dict.fromkeys(("threshold", "weight", "config"), ""),
            )
            if case.threshold:
                raise check.make_error("an assert-set in a test with a threshold is not supported.")
            yield from translate_checks(check["assert"].list_items(), case, code_context)


def _translate_check(
    check: ConfigNode, case: PromptfooCase, code_context: CodeCheckContext
) -> dict[str, Any]:
    variables = case.vars
    unsupported_keys = {
        key: TEST_KEY_HINTS.get(key, "") for key in ("rubricPrompt", "contextTransform", "normalizeUnicode")
    }
    check.report_unknown_keys(_ASSERTION_KEYS, "assertion key", unsupported_keys)
    type_name = check["type"].get_text()
    promptfoo_type = type_name.removeprefix(NEGATION_PREFIX)
    if promptfoo_type not in _NATIVE_TYPES:
        hint = _REPLACEMENT_HINTS.get(promptfoo_type, "")
        raise check["type"].make_error(f"the check {promptfoo_type!r} is not supported. {hint}".rstrip())
    kind = _NATIVE_TYPES[promptfoo_type]
    native: dict[str, Any] = {
        "type": NEGATION_PREFIX + kind if type_name.startswith(NEGATION_PREFIX) else kind
    }
    test_transform = case.options.get("transform") or case.options.get("postprocess")
    transforms = translate_check_transforms((test_transform, check["transform"]), code_context)
    if promptfoo_type in ("python", "javascript"):
        native |= translate_code_check(
            promptfoo_type, check, variables, code_context, is_transformed=bool(transforms)
        )
    elif promptfoo_type == "is-valid-openai-tools-call":
        native |= {"schema": _build_tool_calls_schema(check, code_context.tools), "name": type_name}
        transforms.append(_PARSE_TOOL_CALLS_TRANSFORM)
    else:
        check["config"].ignore()
        if promptfoo_type in ("llm-rubric", "g-eval"):
            native |= _translate_rubric_threshold(check, promptfoo_type)
        elif kind in ("faithfulness", "relevance") and check["threshold"]:
            check["threshold"].report_warning(
                f"the judge's verdict decides {promptfoo_type!r}, not its threshold."
            )
        elif JUDGE_ROLES.get(kind) == "grader":
            check["threshold"].ignore()
        native |= _translate_check_settings(kind, check, variables)
        if kind in _COMPAT_TYPES:
            native["promptfoo_compat"] = True
    if transforms:
        native["promptfoo_transform"] = transforms
    if check["metric"]:
        verify_rendering(check["metric"].get_text(), variables, check)
    if check["metric"] or promptfoo_type == "python":
        native["name"] = (
            translate_template(check["metric"].get_text(), check) if check["metric"] else type_name
        )
    return native | ({"weight": check["weight"].get_number()} if check["weight"] else {})


def _translate_rubric_threshold(check: ConfigNode, promptfoo_type: str) -> dict[str, float]:
    if check["threshold"]:
        # Every score reaches 0, so promptfoo's verdict alone decides.
        return {"threshold": threshold} if (threshold := check["threshold"].get_number()) else {}
    return {"threshold": _G_EVAL_THRESHOLD} if promptfoo_type == "g-eval" else {}


def _build_tool_calls_schema(check: ConfigNode, tools: list[Any]) -> Any:
    """Return the schema of a nonempty list of calls, each with the name and arguments of one of `tools`."""
    functions = [
        tool["function"]
        for tool in tools
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict)
    ]
    if not functions:
        raise check.make_error("the check needs a provider whose 'tools' are in OpenAI's chat format.")
    choices = [
        {
            "properties": {
                "name": {"const": function.get("name")},
                "arguments": function.get("parameters") or {},
            }
        }
        for function in functions
    ]
    items = {"required": ["name"], "properties": {"arguments": {"type": "object"}}, "anyOf": choices}
    return escape_templates({"type": "array", "minItems": 1, "items": items})


def _translate_check_settings(kind: str, check: ConfigNode, variables: Mapping[str, Any]) -> dict[str, Any]:
    value, threshold = check["value"].load_file(), check["threshold"]
    from_file = check["value"].is_file_reference
    match kind:
        case "cost" | "latency":
            return {"max" if kind == "cost" else "max_ms": threshold.get_number()}
        case "refusal":
            return {}
        case "relevance":
            return {"query": "{{ query }}"} if isinstance(variables.get("query"), str) else {}
        case "faithfulness":
            if not variables.get("context"):
                raise check.make_error("context-faithfulness needs a var called 'context'.")
            return {"context": "{{ context }}"}
        case "length":
            if isinstance(value.value, dict):
                value.report_unknown_keys(("min", "max"), "word-count key")
                return {"unit": "words"} | {key: value[key].value for key in ("min", "max") if value[key]}
            return {"unit": "words"} | dict.fromkeys(("min", "max"), _translate_text_value(value, variables))
        case "is-json" | "contains-json":
            schema = (
                _translate_schema(value)
                if value
                else _CONTAINS_OBJECT_SCHEMA
                if kind == "contains-json"
                else None
            )
            return {"schema": schema} if schema else {}
        case "equals" if isinstance(value.value, dict | list):
            if isinstance(value.value, list) and not from_file and is_template(str(value.resolve_data())):
                raise value.make_error("a template in a list that the output must equal is not supported.")
            return {"value": escape_templates(value.resolve_data())}
        case "llm-rubric" if isinstance(value.value, list):
            return {"value": "\n".join(_translate_text_value(item, variables) for item in value.list_items())}
        case _ if kind in _LIST_TYPES:
            return {"value": _translate_list_value(value, variables, from_file)}
    text = _translate_text_value(check["value"], variables)
    match kind:
        case "regex":
            return {"value": translate_regex(text, value)}
        case "levenshtein":
            return {"value": text, "max": int(threshold.get_number()) if threshold else 5}
        case "rouge-l" | "similar":
            return {"value": text, "threshold": threshold.get_number() if threshold else 0.75}
    return {"value": text}


def _translate_text_value(node: ConfigNode, variables: Mapping[str, Any]) -> str:
    if node.is_file_reference:
        text = node.load_file().get_text().strip()
        if is_template(text) and node.location.source != node.context.path:
            # Whether promptfoo renders it depends on how the test file was referenced.
            raise node.make_error(f"{node.value} contains a template. Write it in the check itself.")
        return str(escape_templates(text))
    text = node.get_text()
    if text.startswith("package:"):
        raise node.make_error("a value from a package is not supported.")
    verify_rendering(text, variables, node)
    return translate_template(text, node)


def _translate_list_value(node: ConfigNode, variables: Mapping[str, Any], from_file: bool) -> list[str]:
    if isinstance(node.value, list):
        return [
            escape_templates(item.get_text()) if from_file else _translate_text_value(item, variables)
            for item in node.list_items()
        ]
    # A var may contain separators, so the text is rendered before it is split.
    text = node.get_text()
    if not from_file:
        if text.startswith("package:"):
            raise node.make_error("a value from a package is not supported.")
        text, _ = render_nunjucks(text, variables, node)
    return [escape_templates(item) for item in split_comma_separated(text)]


def _translate_schema(node: ConfigNode) -> Any:
    if isinstance(node.value, str):
        try:
            node = node.replace_value(yaml_files.parse_yaml(node.value))
        except yaml_files.YamlError as error:
            raise node.make_error(f"the schema is {error}") from None
    # Do not resolve the schema's internal `$ref` pointers.
    is_document_root = node.value is node.root
    schema = ConfigNode(
        node.value, node.location, node.context, None if is_document_root else node.root
    ).resolve_data()
    if not isinstance(schema, dict):
        raise node.make_error("a JSON Schema must be a mapping.")
    pairs = list(_iter_nested_items(schema))
    if formats := [value for key, value in pairs if key == "format" and isinstance(value, str)]:
        raise node.make_error(
            f"promptfoo enforces 'format: {formats[0]}' with nonstandard rules. Use 'pattern'."
        )
    if any(key == "nullable" and value is True for key, value in pairs):
        raise node.make_error("'nullable' is not JSON Schema. Add \"null\" to the type.")
    is_draft_7 = any(
        key == "dependencies" or (key == "items" and isinstance(value, list)) for key, value in pairs
    )
    return escape_templates({"$schema": _DRAFT_7} | schema if is_draft_7 else schema)


def _iter_nested_items(data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, dict):
        yield from data.items()
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _iter_nested_items(item)


_REGEX_TOKEN = re.compile(rf"{TEMPLATE_TAG.pattern}|\\.|\[\^?\]|\[\[:|\(\?[a-zA-Z#>]|\{{,\d|.", re.DOTALL)
# In JavaScript these match only ASCII, and `$` does not match before a trailing newline.
_REPLACEMENTS_OUTSIDE_CLASS = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[A-Za-z0-9_]", r"\W": "[^A-Za-z0-9_]"}
_REPLACEMENTS_OUTSIDE_CLASS |= {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "$": r"\Z", "[^]": r"[\s\S]"}
_REPLACEMENTS_INSIDE_CLASS = {r"\d": "0-9", r"\w": "A-Za-z0-9_"}
_INCOMPATIBLE_TOKEN = re.compile(r"\\(?![dDwWbBsSfnrtvxu])[A-Za-z]|\[\]|\[\[:|\(\?.|\{,\d")


def translate_regex(source: str, node: ConfigNode) -> str:
    """Translate the JavaScript regular expression `source` into an equivalent Python pattern."""
    parts, in_class = [], False
    for token in _REGEX_TOKEN.findall(source):
        if _INCOMPATIBLE_TOKEN.fullmatch(token):
            raise node.make_error(f"{token} in a pattern has different meanings in JavaScript and Python.")
        parts.append(
            (_REPLACEMENTS_INSIDE_CLASS if in_class else _REPLACEMENTS_OUTSIDE_CLASS).get(token, token)
        )
        in_class = token == "[" or (in_class and not token.endswith("]")) or (in_class and token == r"\]")
    return "".join(parts)
