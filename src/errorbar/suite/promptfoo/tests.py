"""Read promptfoo's `tests` and `defaultTest`, inline or in CSV, and expand each test into cases."""

import base64
import contextlib
import csv
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.parsing.data_files import FILE_PREFIX, read_rows
from errorbar.parsing.location import MAX_FILE_MB, SourceLocation
from errorbar.suite.promptfoo.code import call_user_function
from errorbar.suite.promptfoo.nodes import ConfigNode, TranslationError, is_javascript_file, is_python_file
from errorbar.suite.promptfoo.nunjucks import expand_env_references, render_nunjucks
from errorbar.templates import find_template_variables, format_as_text

_MAX_COMBINATIONS = 100_000
_MAX_VAR_NESTING = 5
_TEST_KEYS = ("description", "vars", "assert", "threshold", "options", "metadata")
_OPTIONS = (
    "provider",
    "prefix",
    "suffix",
    "disableVarExpansion",
    "disableDefaultAsserts",
    "disableConversationVar",
    "transform",
    "postprocess",
)
_SEPARATE_SUITE_HINT = "Every case runs with every provider and prompt; move this test to a suite of its own."
TEST_KEY_HINTS = {
    **dict.fromkeys(("provider", "providers", "prompts"), _SEPARATE_SUITE_HINT),
    **dict.fromkeys(("assertScoringFunction", "transformVars", "contextTransform", "factuality"), ""),
    "providerOutput": "Grade saved answers with --outputs.",
    "rubricPrompt": "The judge's prompt is errorbar's own; put the instructions in the rubric.",
    "storeOutputAs": "Write a conversation as one native case with 'turns'.",
    "runSerially": "Set evaluateOptions.maxConcurrency to 1.",
    "repeat": "Set evaluateOptions.repeat for all tests.",
}
# promptfoo passes a test's other options to the provider.
_PROVIDER_OPTION_HINTS = dict.fromkeys(
    (
        *("temperature", "top_p", "top_k", "seed", "stop", "response_format", "tools", "tool_choice"),
        *(
            "max_tokens",
            "max_completion_tokens",
            "max_output_tokens",
            "presence_penalty",
            "frequency_penalty",
        ),
        *("reasoning", "reasoning_effort", "thinking", "instructions", "verbosity", "passthrough", "headers"),
    ),
    "Set it in the provider's config.",
)
_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp", ".bmp": "bmp"}
_IMAGE_TYPES[".svg"] = "svg+xml"
_MAX_IMAGE_MB = 20
_UNSUPPORTED_SUFFIXES = (".pdf", ".mp3", ".wav", ".mp4", ".m4a")


class PromptfooCase(Struct, kw_only=True):
    """A promptfoo test expanded to one value per var, with `defaultTest` applied."""

    node: ConfigNode
    vars: dict[str, Any]
    native_vars: dict[str, Any]
    """The vars for the native suite. A file that both tools read identically stays a `file://`."""
    options: dict[str, ConfigNode]
    test_checks: list[ConfigNode]
    default_checks: list[ConfigNode]
    threshold: ConfigNode
    tags: list[str]


def read_default_test(default: ConfigNode) -> ConfigNode:
    with default.context.collect_errors():
        default = default.load_file()
        _validate_test_keys(default)
        return default
    return default.replace_value(None)


def read_cases(
    tests: ConfigNode, scenarios: ConfigNode, default: ConfigNode, prompt_texts: Sequence[str]
) -> list[PromptfooCase]:
    """Return the cases of `tests` and `scenarios`. A function that computes a var receives `prompt_texts`."""
    # With neither, promptfoo runs `defaultTest` once.
    entries = tests if tests.value or scenarios.value else tests.replace_value([{}])
    cases: list[PromptfooCase] = []
    for test, scenario_config in [
        *((test, None) for test in _load_test_list(entries)),
        *_load_scenarios(scenarios),
    ]:
        with tests.context.collect_errors():
            cases += _expand_test(test, scenario_config, default, prompt_texts)
    return cases


def _load_test_list(tests: ConfigNode) -> list[ConfigNode]:
    loaded: list[ConfigNode] = []
    for entry in tests.list_items():
        with entry.context.collect_errors():
            loaded += _load_tests(entry)
    return loaded


def _load_scenarios(scenarios: ConfigNode) -> Iterator[tuple[ConfigNode, ConfigNode]]:
    """Yield each test of each scenario with each entry of the scenario's `config`."""
    for scenario in _load_test_list(scenarios):
        scenario.report_unknown_keys(("description", "config", "tests"), "scenario key")
        tests = _load_test_list(scenario["tests"])
        for config in _load_test_list(scenario["config"]):
            for test in tests if scenario["tests"] else [config.replace_value({})]:
                yield test, config


def _validate_test_keys(test: ConfigNode) -> None:
    test.report_unknown_keys(_TEST_KEYS, "test key", TEST_KEY_HINTS)
    test["options"].report_unknown_keys(_OPTIONS, "option", TEST_KEY_HINTS | _PROVIDER_OPTION_HINTS)


def _load_tests(entry: ConfigNode) -> Iterator[ConfigNode]:
    reference = entry["path"] or entry
    if not isinstance(reference.value, str):
        yield entry
        return
    name = expand_env_references(reference.value, entry)
    if "://" in name.removeprefix(FILE_PREFIX):
        raise entry.make_error(f"tests from {name} are not supported. Save them as CSV, JSON or YAML.")
    if is_python_file(name) or is_javascript_file(name):
        arguments = [entry["config"].resolve_data(load_files=True)] if entry["config"] else []
        generated = call_user_function(entry, name, "generate_tests", arguments)
        if not isinstance(generated, list) or not generated:
            raise entry.make_error(f"{name} must return a nonempty list of tests.")
        yield from entry.replace_value(generated).list_items()
        return
    for path in entry.replace_value(name).find_files():
        tests: list[ConfigNode]
        if path.suffix == ".csv":
            tests = list(read_csv_tests(path, entry))
        elif path.suffix == ".jsonl":
            tests = [
                ConfigNode(row, location, entry.context, row)
                for location, row in read_rows(path, (), entry.location)
            ]
        elif path.suffix in (".yaml", ".yml", ".json"):
            tests = entry.read_document(path).list_items()
        else:
            raise entry.make_error(
                f"tests from {path.name} are not supported. Save them as CSV, JSON or YAML."
            )
        if not tests:
            entry.report_error(f"{path.name} contains no tests.")
        yield from tests


def _expand_test(
    test: ConfigNode, scenario_config: ConfigNode | None, default: ConfigNode, prompt_texts: Sequence[str]
) -> Iterator[PromptfooCase]:
    own_layers = [scenario_config, test] if scenario_config else [test]
    for layer in own_layers:
        if not isinstance(layer.value, dict):
            raise layer.make_error("a test must be a mapping.")
        _validate_test_keys(layer)
    layers = [default, *own_layers]
    options = {name: node for layer in layers for name, node in layer["options"].get_fields().items()}
    options |= {
        name: default["options"][name]
        for name in ("prefix", "suffix")
        if name in options and not options[name].value
    }
    expands = not (options.get("disableVarExpansion") or test.replace_value(None)).value
    var_nodes = {name: node for layer in layers for name, node in _load_vars(layer).items()}
    for name, node in var_nodes.items():
        if node.is_file_reference and "\n" in node.value.strip():
            node.report_warning(
                f"the test at {test.location} is skipped: its var {name!r} starts with file:// and has "
                "several lines, which is an error in promptfoo."
            )
            return
    choices = {name: _expand_var(node, expands) for name, node in var_nodes.items()}
    if math.prod(map(len, choices.values())) > _MAX_COMBINATIONS:
        raise test["vars"].make_error(f"the vars expand into more than {_MAX_COMBINATIONS:,} cases.")
    metadata = {key: node for layer in layers for key, node in layer["metadata"].get_fields().items()}
    tags = [
        f"{key}:{format_as_text(item.resolve_data())}"
        for key, node in metadata.items()
        for item in node.list_items()
    ]
    default_checks = (
        []
        if any(layer["options"]["disableDefaultAsserts"].value is True for layer in own_layers)
        else _load_assertions(default)
    )
    for combination in itertools.product(*choices.values()):
        selected = dict(zip(choices, combination, strict=True))
        variables = {name: value for name, (value, _) in selected.items()}
        computed_vars = _compute_vars(variables, var_nodes, prompt_texts)
        yield PromptfooCase(
            node=test,
            vars=variables | computed_vars,
            native_vars={name: native_value for name, (_, native_value) in selected.items()} | computed_vars,
            options=options,
            test_checks=[check for layer in own_layers for check in _load_assertions(layer)],
            default_checks=default_checks,
            threshold=next(
                filter(None, (layer["threshold"] for layer in reversed(layers))), default["threshold"]
            ),
            tags=tags,
        )


def _load_assertions(test: ConfigNode) -> list[ConfigNode]:
    return [check for entry in test["assert"].list_items() for check in entry.load_file().list_items()]


def _load_vars(test: ConfigNode) -> dict[str, ConfigNode]:
    vars_node = test["vars"]
    if not isinstance(vars_node.value, str | list):
        return vars_node.get_fields()
    assert isinstance(test.location.source, Path)
    files = [
        (entry, path)
        for entry in vars_node.list_items()
        for path in entry.find_files(test.location.source.parent)
    ]
    return {
        name: node for entry, path in files for name, node in entry.read_document(path).get_fields().items()
    }


def _expand_var(node: ConfigNode, expands: bool) -> list[tuple[Any, Any]]:
    """Return each value of the var `node`, paired with its representation in the native suite."""
    try:
        if expands and node.is_file_reference and "*" in node.value:
            paths = [os.path.relpath(path, node.context.directory) for path in node.find_files()]
            return [_resolve_var_value(node.replace_value(FILE_PREFIX + path)) for path in paths]
        is_choice = expands and isinstance(node.value, list) and node.value and isinstance(node[0].value, str)
        return [_resolve_var_value(item) for item in (node.list_items() if is_choice else [node])]
    except TranslationError as problem:
        node.context.report_error(problem.location, problem.message)
        return [("?", "?")]  # A placeholder, so that the test's other errors are reported too.


def _resolve_var_value(node: ConfigNode) -> tuple[Any, Any]:
    if not isinstance(node.value, str):
        value = node.resolve_data()
        if f'"{FILE_PREFIX}' in format_as_text(value):
            raise node.make_error(
                "a file:// inside a list or mapping is not supported. Make it a var of its own."
            )
        return value, value
    text = expand_env_references(node.value, node)
    if text.startswith("package:"):
        raise node.make_error("a var from a package is not supported.")
    if not node.is_file_reference:
        return text.removesuffix("\n"), text.removesuffix("\n")
    path = node.context.directory / text.removeprefix(FILE_PREFIX)
    if _is_function_reference(text):
        return text, text
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise node.make_error(f"a var from {path.name} is not supported: only text and images are.")
    if not path.is_file():
        raise node.make_error(f"there is no file {text.removeprefix(FILE_PREFIX)}.")
    if image_type := _IMAGE_TYPES.get(path.suffix.lower()):
        if path.stat().st_size > _MAX_IMAGE_MB * 2**20:
            raise node.make_error(f"{path.name} is larger than {_MAX_IMAGE_MB} MiB.")
        return (f"data:image/{image_type};base64,{base64.b64encode(path.read_bytes()).decode()}",) * 2
    if path.suffix in (".yaml", ".yml"):
        return (format_as_text(node.read_document(path).resolve_data()),) * 2
    content = node.read_file_text(path)
    if content.strip().startswith(FILE_PREFIX):
        raise node.make_error(f"{path.name} starts with file://, which a var cannot.")
    return content.strip(), text if content.strip() == content.removesuffix("\n") else content.strip()


def _is_function_reference(value: Any) -> bool:
    is_reference = isinstance(value, str) and value.startswith(FILE_PREFIX)
    return is_reference and (is_python_file(value) or is_javascript_file(value))


def _compute_vars(
    variables: dict[str, Any], nodes: dict[str, ConfigNode], prompt_texts: Sequence[str]
) -> dict[str, Any]:
    """Return the value of each var that a function computes, or whose template uses other vars."""
    computed: dict[str, Any] = {}
    for name, value in variables.items():
        if _is_function_reference(value):
            computed[name] = _call_var_function(name, variables | computed, nodes[name], prompt_texts)
    for _ in range(_MAX_VAR_NESTING):
        current = variables | computed
        templates = {
            name: value
            for name, value in current.items()
            if isinstance(value, str)
            and (current.keys() - {name}).intersection(find_template_variables(value))
        }
        if not templates:
            break
        computed |= {name: _render_var(value, current, nodes[name]) for name, value in templates.items()}
    return computed


def _render_var(text: str, variables: dict[str, Any], node: ConfigNode) -> str:
    if node.context.has_redteam:
        raise node.make_error(
            f"the var {node.key!r} uses another, which promptfoo may not render beside 'redteam'."
        )
    if variables.keys() >= set(find_template_variables(text)):
        return render_nunjucks(text, variables, node)[0]
    raise node.make_error(
        f"the var {node.key!r} uses both defined and undefined vars, which is not supported."
    )


def _call_var_function(
    name: str, variables: dict[str, Any], node: ConfigNode, prompt_texts: Sequence[str]
) -> str:
    reference, outputs = variables[name], set()
    for prompt_text in prompt_texts or [""]:
        result = call_user_function(node, reference, "get_var", [name, prompt_text, variables])
        if not isinstance(result, dict) or result.get("error") or not isinstance(result.get("output"), str):
            raise node.make_error(f"{reference} must return an 'output' that is text, not {result!r:.80}.")
        outputs.add(
            result["output"].strip() if is_python_file(reference) else result["output"].removesuffix("\n")
        )
    if len(outputs) > 1:
        raise node.make_error(
            f"{reference} returns a different value for each prompt, which is not supported."
        )
    if (output := str(outputs.pop())).startswith(FILE_PREFIX):
        raise node.make_error(f"{reference} returns a value that starts with file://, which a var cannot.")
    node.report_warning(f"{reference} runs when the suite loads. A different value makes a different case.")
    return output


# All promptfoo assertion types, supported or not. Any other cell is the expected output.
_ASSERTION_TYPES = (
    r"(?:agent|llm|search)-rubric|(?:answer|context|conversation)-relevance|context-(?:faithfulness|recall)"
    r"|i?contains(?:-all|-any)?|(?:contains|is)-(?:html|json|sql|xml)|is-refusal|equals|starts-with|regex"
    r"|is-valid-(?:function|openai-function|openai-tools)-call|model-graded-(?:closedqa|factuality)"
    r"|bleu|gleu|meteor|rouge-[lns]|levenshtein|similar(?::cosine|:dot|:euclidean)?|perplexity(?:-score)?"
    r"|classifier|cost|latency|factuality|finish-reason|g-eval|guardrails|moderation|pi|webhook|word-count"
    r"|javascript|python|ruby|tool-call-f1|skill-used|trace-(?:error-spans|span-count|span-duration)"
    r"|trajectory:(?:goal-success|tool-args-match|step-count|tool-sequence|tool-used)"
)
_ASSERTION_CELL = re.compile(rf"((?:not-)?({_ASSERTION_TYPES}))(?:\((\d+(?:\.\d+)?)\))?(?::(.*))?", re.DOTALL)
_ALIASES = {"fn": "javascript", "eval": "javascript", "grade": "llm-rubric"}
_CELL_THRESHOLDS = {"similar": 0.8} | dict.fromkeys(("cost", "latency", "levenshtein", "rouge-l"), 0.75)
_THRESHOLD_COLUMN = re.compile(r"__config:__expected([1-9]\d*)?:threshold")


def read_csv_tests(path: Path, referenced_at: ConfigNode) -> Iterator[ConfigNode]:
    csv.field_size_limit(MAX_FILE_MB * 2**20)
    reader = csv.reader(io.StringIO(referenced_at.read_file_text(path)), strict=True)
    line, header = 1, list[str]()
    try:
        for cells in reader:
            row = ConfigNode(None, SourceLocation(path, line), referenced_at.context)
            line = reader.line_num + 1
            if not header:
                header = [name.strip() for name in cells]
                if len(set(header)) < len(header):
                    raise row.make_error("two columns have the same name, and promptfoo reads only the last.")
            elif cells and len(cells) != len(header):
                row.report_error(f"the row has {len(cells)} cells, and the header has {len(header)}.")
            elif cells:
                yield row.replace_value(_parse_csv_row(dict(zip(header, cells, strict=True)), row))
    except csv.Error as error:
        raise SourceLocation(path, line).make_error(f"not valid CSV: {error}.") from None


def _parse_csv_row(cells: dict[str, str], row: ConfigNode) -> dict[str, Any]:
    test: dict[str, Any] = {"vars": {}, "assert": [], "options": {}, "metadata": {}}
    thresholds = {}
    for name, cell in cells.items():
        if not name.startswith("__"):
            test["vars"][name] = cell
        elif not cell.strip():
            continue
        elif name.startswith("__expected"):
            test["assert"].append(
                _parse_assertion_cell(cell.strip()) | {"metric": cells.get("__metric") or None}
            )
        elif name in ("__prefix", "__suffix"):
            test["options"][name[2:]] = cell
        elif name in ("__description", "__providerOutput", "__threshold"):
            test[name[2:]] = _parse_number(cell) if name == "__threshold" else cell
        elif name.startswith("__metadata:"):
            values = re.split(r"(?<!\\),", cell) if name.endswith("[]") else [cell]
            key = name.partition(":")[2].removesuffix("[]")
            test["metadata"][key] = [value.strip().replace("\\,", ",") for value in values]
        elif column := _THRESHOLD_COLUMN.fullmatch(name):
            thresholds[int(column[1] or 1) - 1] = _parse_number(cell)
        elif name != "__metric":
            row.context.report_error(
                SourceLocation(row.location.source, 1), f"the column {name!r} is not supported."
            )
    for index, check in enumerate(test["assert"]):
        check["threshold"] = thresholds.get(index, check.get("threshold"))
    return test


def _parse_assertion_cell(cell: str) -> dict[str, Any]:
    prefix, colon, rest = cell.partition(":")
    if colon and prefix in _ALIASES:
        return {"type": _ALIASES[prefix], "value": rest.strip()}
    if cell.startswith(FILE_PREFIX) and (is_javascript_file(cell) or is_python_file(cell)):
        return {"type": "python" if is_python_file(cell) else "javascript", "value": cell}
    if match := _ASSERTION_CELL.fullmatch(cell):
        type_name, kind, threshold, value = match.groups()
        threshold = _parse_number(threshold) if threshold else _CELL_THRESHOLDS.get(kind)
        return {"type": type_name, "value": value.strip() if value else None, "threshold": threshold}
    return {"type": "equals", "value": cell}


def _parse_number(cell: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(cell)
    return cell


def split_comma_separated(text: str) -> list[str]:
    """Split a list such as `a, "b, c"` at the commas that are outside double quotes."""
    items = re.findall(r'"((?:\\["\\]|""|[^"])*)"\s*(?:,|$)|([^,\s][^,]*)', text)
    return [unquoted.strip() or re.sub(r'\\(["\\])|"(")', r"\1\2", quoted) for quoted, unquoted in items]
