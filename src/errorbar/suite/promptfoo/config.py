"""Translate a promptfoo config into a native suite document, or report every unsupported part."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from errorbar.parsing.conversion import convert_value
from errorbar.parsing.location import LocatedDict, SourceLocation
from errorbar.providers import PROVIDERS
from errorbar.suite.cases import AssertionBuilder, looks_like_checks
from errorbar.suite.promptfoo import Notice
from errorbar.suite.promptfoo.checks import TranslatedCheck, translate_checks
from errorbar.suite.promptfoo.code import CodeCheckContext
from errorbar.suite.promptfoo.judges import JudgeCollector, translate_judge
from errorbar.suite.promptfoo.model_providers import omits_default_temperature
from errorbar.suite.promptfoo.nodes import ConfigNode, TranslationContext
from errorbar.suite.promptfoo.nunjucks import render_verified, translate_setting
from errorbar.suite.promptfoo.prompts import PromptfooPrompt, deduplicate_names, looks_like_chat, read_prompts
from errorbar.suite.promptfoo.providers import (
    WRAPPER_KEYS,
    build_wrapper,
    iter_provider_entries,
    translate_provider,
    wrap_provider,
)
from errorbar.suite.promptfoo.tests import PromptfooCase, read_cases, read_default_test
from errorbar.templates import format_as_text, is_template

TranslatedProvider = tuple[dict[str, Any], ConfigNode]

_MODEL_TYPES = ("openai", "anthropic", "ollama", "gemini", "vertex", "bedrock")
_ANY_ANSWER_CHECK = {"type": "expression", "value": "output is string", "name": "answered"}


def add_affixes(prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]) -> None:
    """Add the `prefix` and `suffix` options to `prompts`: as text if all cases agree, or else as a var."""
    for name in ("prefix", "suffix"):
        nodes = [case.options.get(name) for case in cases]
        texts = [node.get_text() if node else "" for node in nodes]
        if not any(texts):
            continue
        first_node = next(node for node in nodes if node)
        affix = texts[0]
        if any(prompt.text is None for prompt in prompts):
            first_node.report_error(f"a {name} is supported only with text prompts.")
            continue
        if len(set(texts)) > 1:
            if any(map(is_template, texts)):
                first_node.report_error(f"a {name} that is a template must be the same for every test.")
            affix = f"{{{{ __{name} }}}}"
            for case, text in zip(cases, texts, strict=True):
                case.vars[f"__{name}"] = case.native_vars[f"__{name}"] = text
        for prompt in prompts:
            prompt.text = f"{affix}{prompt.text}" if name == "prefix" else f"{prompt.text}{affix}"


def validate_prompt(
    prompt: PromptfooPrompt, providers: Sequence[TranslatedProvider], cases: Sequence[PromptfooCase]
) -> None:
    """Report each case in which a provider would receive a different request than from promptfoo."""
    kinds = {settings["type"] for settings, _ in providers}
    node = prompt.node
    if [part["role"] for part in prompt.messages or ()] == ["user"] and kinds - {*_MODEL_TYPES, "http"}:
        node.report_error(
            "a chat of one user message reaches a script as plain text. Write it as a text prompt."
        )
    if "anthropic" in kinds and re.search(r"(?m)^\s*(system|user|assistant|thinking):", prompt.text or ""):
        node.report_error("promptfoo splits this text into messages for Anthropic. Write it as a JSON chat.")
    for text in prompt.templates:
        for case in cases:
            if looks_like_chat(render_verified(text, case.vars, node)) and prompt.text:
                _enable_chat_parsing(providers, case)


def _enable_chat_parsing(providers: Sequence[TranslatedProvider], case: PromptfooCase) -> None:
    for settings, _ in providers:
        if settings["type"] in _MODEL_TYPES:
            settings["parse_chat"] = True
        elif settings["type"] == "http":
            case.node.report_error(
                "an HTTP provider cannot send a chat that is JSON only once it is rendered."
            )


def wrap_prompt_functions(
    providers: Sequence[TranslatedProvider], prompts: Sequence[PromptfooPrompt]
) -> list[dict[str, Any]]:
    """Return the settings of one `promptfoo-prompt` provider per provider and prompt function."""
    for prompt in prompts:
        if not prompt.function:
            prompt.node.report_error(
                "a template prompt with a prompt function is not supported. Use two configs."
            )
    return [
        build_wrapper({key: value for key, value in settings.items() if key != "only_prompts"})
        | {
            "id": f"{settings['id']}/{prompt.id}" if len(prompts) > 1 else settings["id"],
            "function": prompt.function,
        }
        for settings, _ in providers
        for prompt in prompts
        if prompt.id in settings.get("only_prompts", [prompt.id])
    ]


def configure_json_parsing(providers: Sequence[TranslatedProvider], *, has_code: bool) -> bool:
    """Return whether checks must parse every output. If not, set `parse_json` where promptfoo parses."""
    parsed = [settings for settings, entry in providers if _is_output_parsed(settings, entry)]
    if len(parsed) == len(providers) and all(settings.keys().isdisjoint(WRAPPER_KEYS) for settings in parsed):
        return bool(parsed)
    for settings in parsed:
        if has_code or "transform" in settings:
            settings["parse_json"] = True
    return False


def _is_output_parsed(settings: dict[str, Any], entry: ConfigNode) -> bool:
    if settings["type"] == "http":
        return not re.search("transformResponse|responseParser", str(entry.resolve_data()))
    params = settings.get("params", {}) if settings["type"] == "openai" else {}
    response_format = params.get("response_format") or params.get("text", {}).get("format")
    return isinstance(response_format, dict) and response_format.get("type") == "json_schema"


_TRANSLATED_KEYS = (
    "providers",
    "targets",
    "prompts",
    "tests",
    "scenarios",
    "maxConcurrency",
    "defaultTest",
    "env",
    "evaluateOptions",
    "commandLineOptions",
)
_IGNORED_KEYS = (
    "sharing",
    "outputPath",
    "writeLatestResults",
    "tags",
    "metadata",
    "assertionTemplates",
    "$schema",
)
# promptfoo ignores unknown keys, so one file can configure both tools.
_NATIVE_KEYS = (
    "suite",
    "description",
    "grader",
    "embedder",
    "gate",
    "seed",
    "target_delta",
    "requests_per_minute",
)
_DISPLAY_OPTIONS = (
    "showProgressBar",
    "silent",
    "verbose",
    "table",
    "tableCellMaxLength",
    "progressBar",
    "description",
)
_STORAGE_OPTIONS = ("share", "noShare", "write", "output")
_SKIPPED_KEYS = ("redteam", "derivedMetrics", "tracing")
_UNSUPPORTED_KEYS = dict.fromkeys(("extensions", "nunjucksFilters", "basePath"), "")
_UNSUPPORTED_OPTIONS = dict.fromkeys(
    (
        *("prompts", "providers", "vars", "var", "tests", "assertions", "modelOutputs", "extension"),
        *("promptPrefix", "promptSuffix", "maxEvalTimeMs"),
    ),
    "",
) | dict.fromkeys(
    (
        f"filter{name}"
        for name in ("FirstN", "Metadata", "Pattern", "Prompts", "Providers", "Range", "Sample", "Targets")
    ),
    "See --filter, --tag, --provider and --prompt.",
)
_DISABLE_VARIABLES = (
    "DISABLE_VAR_EXPANSION",
    "DISABLE_TEMPLATING",
    "DISABLE_JSON_AUTOESCAPE",
    "DISABLE_REF_PARSER",
)
_UNSUPPORTED_VARIABLES = (*_DISABLE_VARIABLES, "PROMPT_SEPARATOR", "CSV_DELIMITER", "PASS_RATE_THRESHOLD")
_DEFAULT_CONCURRENCY = 4


def translate_config(
    path: Path, document: dict[str, Any], *, for_export: bool = False
) -> tuple[dict[str, Any], list[Notice]]:
    """Return the native suite for `document` and notices, or raise `InputError` with every translation error.

    With `for_export`, the suite will be saved, so it must contain no value from the environment.
    """
    context = TranslationContext(path, for_export=for_export)
    config = ConfigNode(document, SourceLocation(path), context, document)
    suite: dict[str, Any] = {"suite": path.stem}
    with context.collect_errors():
        suite |= {key: config[key].resolve_data() for key in _NATIVE_KEYS if config[key]}
        _read_top_level_keys(config)
        suite |= _translate_run_settings(config)
        suite |= _translate_suite_body(config)
    if context.errors:
        raise context.make_input_error()
    return suite, context.list_notices()


def _read_top_level_keys(config: ConfigNode) -> None:
    context = config.context
    referenced_keys = re.findall(r"'\$ref': '#/([^/']+)", str(config.value))
    anchors = [key for key in config.value if key.startswith("x-")]
    config.report_unknown_keys(
        (*_TRANSLATED_KEYS, *_IGNORED_KEYS, *_NATIVE_KEYS, *_SKIPPED_KEYS, *referenced_keys, *anchors),
        "key",
        _UNSUPPORTED_KEYS,
    )
    context.has_redteam = bool(config["redteam"])
    if config["redteam"] and not (config["tests"].value or config["scenarios"].value):
        raise config["redteam"].make_error(
            "the config has a 'redteam' block and no tests. Run 'promptfoo redteam generate' to write them."
        )
    for key in _SKIPPED_KEYS:
        if config[key]:
            config[key].report_warning(f"the {key!r} block is skipped. The tests run without it.")
    context.env = {
        name: translate_setting(node.get_text(), node)
        for name, node in config["env"].get_fields().items()
        if node
    }
    for name in (f"PROMPTFOO_{switch}" for switch in _UNSUPPORTED_VARIABLES):
        if context.is_variable_set(name):
            config["env"][name].report_error(f"{name} is set, and errorbar does not support it.")


def _list_provider_entries(config: ConfigNode) -> list[ConfigNode]:
    return list(iter_provider_entries(config["providers"] or config["targets"]))


def _get_option(config: ConfigNode, name: str) -> ConfigNode:
    return config["commandLineOptions"][name] or config["evaluateOptions"][name]


def _translate_run_settings(config: ConfigNode) -> dict[str, Any]:
    for section in (config["evaluateOptions"], config["commandLineOptions"]):
        known_keys = (
            "repeat",
            "maxConcurrency",
            "timeoutMs",
            "grader",
            *_DISPLAY_OPTIONS,
            *_STORAGE_OPTIONS,
            "cache",
            "delay",
            "envPath",
        )
        section.report_unknown_keys(known_keys, "option", _UNSUPPORTED_OPTIONS)
    if env_path := _get_option(config, "envPath"):
        env_path.report_warning("'envPath' is not read. Export its variables.")
    settings: dict[str, Any] = {"concurrency": _DEFAULT_CONCURRENCY}
    for promptfoo_key, native_key in (("repeat", "repeat"), ("maxConcurrency", "concurrency")):
        if node := _get_option(config, promptfoo_key) or (
            config[promptfoo_key] if native_key == "concurrency" else None
        ):
            if not isinstance(node.value, int) or node.value < 1:
                node.report_error(f"{promptfoo_key!r} must be an integer of at least 1, not {node.value!r}.")
            settings[native_key] = node.value
    if _get_option(config, "cache").value is False:
        settings["cache"] = False
    if _get_option(config, "delay").value:
        settings["concurrency"] = 1
    delays = [_get_option(config, "delay"), *(entry["delay"] for entry in _list_provider_entries(config))]
    delay_ms = max((delay.get_number() for delay in delays if delay), default=0)
    if delay_ms > 0 and not config["requests_per_minute"]:
        settings["requests_per_minute"] = settings["concurrency"] * 60_000 / delay_ms
    return settings


def _translate_suite_body(config: ConfigNode) -> dict[str, Any]:
    context = config.context
    prompts = read_prompts(config["prompts"])
    default = read_default_test(config["defaultTest"])
    prompt_texts = [prompt.text or format_as_text(prompt.messages) for prompt in prompts]
    cases = read_cases(config["tests"], config["scenarios"], default, prompt_texts)
    add_affixes(prompts, cases)
    providers = _translate_providers(config, prompts, cases)
    for prompt in prompts:
        with context.collect_errors():
            validate_prompt(prompt, providers, cases)

    judges = JudgeCollector(_get_option(config, "grader"))
    code_context = CodeCheckContext(
        parses_json=configure_json_parsing(providers, has_code=any(map(_runs_code, cases))),
        has_prompt_functions=any(prompt.function for prompt in prompts),
        tools=next(
            (settings["params"]["tools"] for settings, _ in providers if "tool_call_output" in settings), []
        ),
    )
    builder = AssertionBuilder(context.directory)
    checks = [_translate_case_checks(case, code_context, builder, judges) for case in cases]
    if not cases and isinstance(default["options"]["provider"].value, dict | str):
        with context.collect_errors():
            translate_judge(default["options"]["provider"]["text"] or default["options"]["provider"])

    body: dict[str, Any] = {"providers": [wrap_provider(settings) for settings, _ in providers]}
    with context.collect_errors():
        if any(prompt.function for prompt in prompts):
            body["providers"] = wrap_prompt_functions(providers, prompts)
        else:
            body["prompts"] = [prompt.translate() for prompt in prompts]
    for role in judges.checks_without_judge:
        if not config[role]:
            with context.collect_errors():
                judges.select_default_judge(role)
    for role, (settings, node) in judges.selected.items():
        _validate_provider(settings, node)
        body[role] = config[role].resolve_data() or settings
    default_vars = default["vars"].value
    return body | _build_native_tests(
        cases, checks, set(default_vars if isinstance(default_vars, dict) else ())
    )


def _runs_code(case: PromptfooCase) -> bool:
    checks = str([check.value for check in case.test_checks + case.default_checks])
    return "transform" in case.options or bool(re.search(r"(python|javascript|transform)'", checks))


def _translate_providers(
    config: ConfigNode, prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]
) -> list[TranslatedProvider]:
    if config["providers"] and config["targets"]:
        config["targets"].report_error("give 'providers' or 'targets', not both.")
    translated: list[TranslatedProvider] = []
    for entry in _list_provider_entries(config):
        with config.context.collect_errors():
            settings = translate_provider(entry, prompts, cases)
            if _get_option(config, "timeoutMs").value:
                settings.setdefault("timeout_s", _get_option(config, "timeoutMs").get_number() / 1000)
            _validate_provider(settings, entry)
            if omits_default_temperature(settings):
                entry.report_warning(
                    "promptfoo defaults to 'temperature: 0', and errorbar sends only what is set."
                )
            if settings.get("only_prompts") != []:
                translated.append((settings, entry))
    for (settings, _), name in zip(
        translated, deduplicate_names([settings["id"] for settings, _ in translated]), strict=True
    ):
        settings["id"] = name
    return translated


def _validate_provider(settings: dict[str, Any], node: ConfigNode) -> None:
    """Validate `settings` while the line of `node` is known. The native loader validates them again."""
    numeric_keys = ("temperature", "top_p", "max_tokens", "retries", "dimensions")
    static_settings = {
        key: value
        for key, value in settings.items()
        if key not in WRAPPER_KEYS and not (key in numeric_keys and "${" in str(value))
    }
    with node.context.collect_errors():
        convert_value(
            static_settings, PROVIDERS.find(static_settings.pop("type")), node.location.get_child("config")
        )


_NativeChecks = list[dict[str, Any]]


def _translate_case_checks(
    case: PromptfooCase, code_context: CodeCheckContext, builder: AssertionBuilder, judges: JudgeCollector
) -> tuple[_NativeChecks, _NativeChecks]:
    """Return the translated checks of `case`: those of its test, and those of `defaultTest`."""
    context = case.node.context
    test_checks = list(translate_checks(case.test_checks, case, code_context))
    default_checks = list(translate_checks(case.default_checks, case, code_context))
    all_checks: list[TranslatedCheck] = test_checks + default_checks
    judges.add_checks(case, all_checks)
    for native, node in all_checks:
        # Build the assertion here too, because the native loader does not know its line.
        with context.collect_errors():
            builder.build([(native, node.location)], case.vars)
    if case.threshold and not (
        isinstance(case.threshold.value, int | float) and 0 <= case.threshold.value <= 1
    ):
        case.threshold.report_error("a test's threshold must be from 0 to 1.")
    elif case.threshold.value == 0:
        case.threshold.report_warning("with a threshold of 0, any answer passes, as in promptfoo.")
        for native, _ in all_checks:
            native["weight"] = 0
    elif all(native.get("weight") == 0 for native, _ in all_checks):
        if case.threshold and all_checks:
            case.threshold.report_error("the checks all have weight 0, so no answer can reach the threshold.")
        case.node.report_warning("a test with no check passes on any answer, as in promptfoo.")
    if all(native.get("weight") == 0 for native, _ in all_checks):
        test_checks.append((dict(_ANY_ANSWER_CHECK), case.node))
    for name, value in case.vars.items():
        if looks_like_checks(name, value):
            case.node["vars"][name].report_error(f"the var {name!r} contains checks, which would never run.")
    return [native for native, _ in test_checks], [native for native, _ in default_checks]


def _build_native_tests(
    cases: list[PromptfooCase], checks: list[tuple[_NativeChecks, _NativeChecks]], default_vars: set[str]
) -> dict[str, Any]:
    """Return the native `tests`, and `defaults` for the `defaultTest` values that all cases share."""
    if not cases:
        return {"tests": []}
    common_vars = {
        name: value
        for name, value in cases[0].native_vars.items()
        if name in default_vars and all(repr(case.native_vars.get(name)) == repr(value) for case in cases)
    }
    common_checks = (
        checks[0][1] if all(default_checks == checks[0][1] for _, default_checks in checks) else []
    )
    tests = [
        _omit_empty_values(
            description=case.node["description"].resolve_data(),
            vars={name: value for name, value in case.native_vars.items() if name not in common_vars},
            tags=case.tags,
            threshold=case.threshold.value,
            **{"assert": test_checks if common_checks else test_checks + default_checks},
        )
        for case, (test_checks, default_checks) in zip(cases, checks, strict=True)
    ]
    if not cases[0].node.context.for_export:
        tests = [LocatedDict(test, case.node.location) for test, case in zip(tests, cases, strict=True)]
    return _omit_empty_values(
        defaults=_omit_empty_values(vars=common_vars, **{"assert": common_checks}), tests=tests
    )


def _omit_empty_values(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}
