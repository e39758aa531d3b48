"""Translate a promptfoo provider or grader: a model API, an HTTP endpoint or a program."""

from collections.abc import Iterator, Sequence
from typing import Any

from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.suite.promptfoo.cloud_providers import CLOUD_VENDORS, translate_cloud_model
from errorbar.suite.promptfoo.code import reject_context_reads, translate_transform
from errorbar.suite.promptfoo.http_providers import translate_endpoint
from errorbar.suite.promptfoo.model_providers import VENDORS, translate_model
from errorbar.suite.promptfoo.nodes import (
    ConfigNode,
    is_javascript_file,
    is_python_file,
    split_function_reference,
)
from errorbar.suite.promptfoo.nunjucks import (
    translate_setting,
)
from errorbar.suite.promptfoo.prompts import PromptfooPrompt, matches_prompt_reference
from errorbar.suite.promptfoo.tests import PromptfooCase

_PROVIDER_KEYS = ("id", "label", "config", "prompts", "transform", "delay", "env")
_PROVIDER_HINTS = {"inputs": ""}
_MIN_TIMEOUT_MS = 1000
"""A lower `timeout` is meant as seconds."""

WRAPPER_KEYS = ("transform", "response_parser", "tool_call_output", "parse_json", "parse_chat")
"""The settings in a translated provider that belong to a `promptfoo-prompt` wrapper."""
HARNESS_KEYS = ("timeout_s", "retries", "concurrency", "only_prompts", "price")


def iter_provider_entries(providers_node: ConfigNode) -> Iterator[ConfigNode]:
    """Yield the node of each provider, expanding references to YAML and JSON files."""
    for entry in providers_node.list_items():
        if entry.is_file_reference and entry.value.endswith((".yaml", ".yml", ".json")):
            with providers_node.context.collect_errors():
                yield from entry.load_file().list_items()
        else:
            yield entry


def translate_provider(
    entry: ConfigNode, prompts: Sequence[PromptfooPrompt] = (), cases: Sequence[PromptfooCase] = ()
) -> dict[str, Any]:
    """Return the native settings for the provider `entry`, including an `id`."""
    context, config_env = entry.context, entry.context.env
    provider_env = {
        name: translate_setting(node.get_text(), node)
        for name, node in entry["env"].get_fields().items()
        if node
    }
    context.env = config_env | provider_env
    try:
        return _translate_provider_entry(entry, prompts, cases)
    finally:
        context.env = config_env


def _translate_provider_entry(
    entry: ConfigNode, prompts: Sequence[PromptfooPrompt], cases: Sequence[PromptfooCase]
) -> dict[str, Any]:
    id_node, options = entry, entry.replace_value(None)
    if isinstance(entry.value, dict):
        id_node, options = entry["id"], entry
        if len(entry.value) == 1 and not id_node:
            ((key, options),) = entry.get_fields().items()
            id_node = options.replace_value(key)
        options.report_unknown_keys(_PROVIDER_KEYS, "provider key", _PROVIDER_HINTS)
    name, config = translate_setting(id_node.get_text(), id_node), options["config"].load_file()
    vendor, _, remainder = name.partition(":")
    # A URL or a command line can contain a secret, so neither is used as an id.
    label = name if "${" not in name else vendor
    if vendor in VENDORS:
        native = translate_model(name, config, id_node)
    elif vendor in CLOUD_VENDORS:
        native = translate_cloud_model(name, config, id_node)
    elif vendor in ("http", "https") or (name.startswith("${") and config):
        native, label = translate_endpoint(name, config, prompts, cases), "http"
    elif name == "echo":
        native = {"type": "promptfoo-echo"}
    elif vendor == "exec":
        native, label = (
            {"type": "promptfoo-exec", "command": remainder.strip()} | _translate_params(config),
            "exec",
        )
    elif vendor == "python" or (name.startswith(FILE_PREFIX) and is_python_file(name)):
        native = _translate_python_provider(name.removeprefix("python:"), config, id_node)
        label = name.removeprefix(FILE_PREFIX)
    elif is_javascript_file(name):
        label = name.removeprefix(FILE_PREFIX)
        for path in id_node.replace_value(label).find_files():
            reject_context_reads(
                id_node.read_file_text(path), ("originalProvider", "getCache", "logger"), id_node
            )
        native = {"type": "promptfoo-javascript", "function": label} | _translate_params(
            config, load_files=True
        )
    else:
        raise id_node.make_error(
            f"the provider {name!r} is not supported. If it has an OpenAI-compatible API, "
            "use 'openai:chat:MODEL' with 'apiBaseUrl'."
        )
    if not native["type"].startswith("promptfoo-"):
        native |= _translate_limits(config) | _translate_price(config)
    if options["transform"]:
        native["transform"] = translate_transform(options["transform"])
    if options["prompts"] and prompts:
        native |= _select_prompts(options["prompts"], prompts)
    label_node = options["label"] if options is entry else options["label"] or options["id"]
    return {"id": label_node.get_text() if label_node else label} | native


def wrap_provider(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` inside a `promptfoo-prompt` provider if it has one of `WRAPPER_KEYS`."""
    if settings.keys().isdisjoint(WRAPPER_KEYS):
        return settings
    return build_wrapper(settings)


def build_wrapper(settings: dict[str, Any]) -> dict[str, Any]:
    outer_keys = (*WRAPPER_KEYS, *HARNESS_KEYS)
    inner = {key: value for key, value in settings.items() if key not in outer_keys}
    wrapper = {"id": settings["id"], "type": "promptfoo-prompt", "provider": inner}
    return wrapper | {key: settings[key] for key in outer_keys if key in settings}


def _translate_limits(config: ConfigNode) -> dict[str, Any]:
    limits = {"concurrency": config["maxConcurrency"].get_number()} if config["maxConcurrency"] else {}
    if isinstance(config["timeout"].value, int) and config["timeout"].value >= _MIN_TIMEOUT_MS:
        return limits | {"timeout_s": config["timeout"].value / 1000}
    config["timeout"].ignore()
    return limits


def _translate_price(config: ConfigNode) -> dict[str, Any]:
    """Convert promptfoo's dollars per token to dollars per million tokens."""
    costs = {side: config[f"{side}Cost"] or config["cost"] for side in ("input", "output")}
    if not any(costs.values()):
        return {}
    if not all(costs.values()):
        raise config.make_error("give both 'inputCost' and 'outputCost'.")
    return {"price": {side: cost.get_number() * 1e6 for side, cost in costs.items()}}


def _select_prompts(references: ConfigNode, prompts: Sequence[PromptfooPrompt]) -> dict[str, list[str]]:
    names = [reference.get_text() for reference in references.list_items()]
    selected = [
        prompt.id for prompt in prompts if any(matches_prompt_reference(prompt, name) for name in names)
    ]
    if not selected:
        references.report_warning("no prompt has one of these labels, so the provider is skipped.")
    return {} if len(selected) == len(prompts) else {"only_prompts": selected}


def _translate_python_provider(reference: str, config: ConfigNode, id_node: ConfigNode) -> dict[str, Any]:
    file, function = split_function_reference(reference)
    for path in id_node.replace_value(file).find_files():
        reject_context_reads(id_node.read_file_text(path), ("prompt", "evaluationId"), id_node)
    if config["pythonExecutable"]:
        config["pythonExecutable"].report_error(
            "'pythonExecutable' is not supported: errorbar's own Python runs it."
        )
    native: dict[str, Any] = {"type": "promptfoo-python", "function": f"{file}:{function or 'call_api'}"}
    # promptfoo makes one call at a time in each process, so the function may not be thread-safe.
    native["concurrency"] = config["workers"].get_number() if config["workers"] else 1
    if config["timeout"]:
        native["timeout_s"] = config["timeout"].get_number() / 1000
    return native | _translate_params(config, load_files=True)


def _translate_params(config: ConfigNode, *, load_files: bool = False) -> dict[str, Any]:
    return (
        {"params": translate_setting(config.resolve_data(load_files=load_files), config)}
        if config.get_fields()
        else {}
    )
