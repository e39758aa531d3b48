"""Translate promptfoo's `google:`, `vertex:` and `bedrock:` providers."""

import re
from typing import Any

from errorbar.parsing.text_values import parse_embedded_json
from errorbar.suite.promptfoo.model_providers import COMMON_KEYS, FIXED_SAMPLING_CLAUDE, read_model_settings
from errorbar.suite.promptfoo.nodes import ConfigNode

CLOUD_VENDORS = ("google", "palm", "vertex", "bedrock")

_GENERATION_KEYS = ("temperature", "topP", "topK", "stopSequences", "maxOutputTokens")
_GOOGLE_KEYS = (
    *(*_GENERATION_KEYS, "generationConfig", "safetySettings", "systemInstruction", "responseSchema"),
    *("apiKey", "apiBaseUrl", "apiHost", "apiVersion", "headers", "passthrough", "projectId", "region"),
)
_BEDROCK_KEYS = (
    *(
        "region",
        "profile",
        "temperature",
        "top_p",
        "topP",
        "max_tokens",
        "maxTokens",
        "stop",
        "stopSequences",
    ),
    *("inferenceConfig", "additionalModelRequestFields"),
)
_UNSUPPORTED_KEYS = dict.fromkeys(
    (
        *("tools", "toolConfig", "tool_choice", "toolChoice", "functionToolCallbacks", "mcp", "context"),
        *("examples", "credentials", "keyFilename", "accessKeyId", "secretAccessKey", "sessionToken"),
        *("endpoint", "thinking", "top_k", "guardrailIdentifier", "max_gen_len", "textGenerationConfig"),
    ),
    "",
)
_UNSUPPORTED_BEDROCK_APIS = re.compile(
    r"(embeddings?|kb|knowledge-base|agents?|video|nova-sonic|responses|mantle):"
)
_KEY_VARIABLES = ("GOOGLE_API_KEY", "GEMINI_API_KEY")


def translate_cloud_model(name: str, config: ConfigNode, id_node: ConfigNode) -> dict[str, Any]:
    vendor, _, remainder = name.partition(":")
    model_name = re.sub(r"^(chat|converse|completion):", "", remainder)
    if vendor == "bedrock" and model_name and not _UNSUPPORTED_BEDROCK_APIS.match(model_name):
        native = _translate_bedrock(model_name, config)
    elif vendor != "bedrock" and re.fullmatch(r"(gemini|gemma)(?!.*(embedding|image|tts))[^:]*", model_name):
        native = _translate_google(vendor, model_name, config)
    else:
        raise id_node.make_error(f"the provider {name!r} is not supported.")
    return native | ({"retries": config["maxRetries"].get_number()} if config["maxRetries"] else {})


def _translate_google(vendor: str, model_name: str, config: ConfigNode) -> dict[str, Any]:
    unsupported = {key: hint for key, hint in _UNSUPPORTED_KEYS.items() if key != "top_k"}
    settings = read_model_settings(config, (*COMMON_KEYS, *_GOOGLE_KEYS), vendor, unsupported)
    for key in ("generationConfig", "passthrough"):
        config[key].get_fields()
    generation = {key: settings[key] for key in _GENERATION_KEYS if key in settings}
    generation |= settings.get("generationConfig", {})
    if "responseSchema" in settings:
        schema = parse_embedded_json(text) if isinstance(text := settings["responseSchema"], str) else text
        generation |= {"responseSchema": schema, "responseMimeType": "application/json"}
    params: dict[str, Any] = {"generationConfig": generation} if generation else {}
    if isinstance(safety_settings := settings.get("safetySettings"), list):
        params["safetySettings"] = [
            {"category": item.get("category"), "threshold": item.get("threshold") or item.get("probability")}
            for item in safety_settings
            if isinstance(item, dict)
        ]
    if instruction := settings.get("systemInstruction"):
        params["systemInstruction"] = (
            {"parts": [{"text": instruction}]} if isinstance(instruction, str) else instruction
        )
    env = config.context.env
    native = {
        "type": "vertex" if vendor == "vertex" else "gemini",
        "model": model_name,
        "base_url": f"https://{settings['apiHost']}" if "apiHost" in settings else settings.get("apiBaseUrl"),
        "api_key": settings.get("apiKey") or next(filter(None, map(env.get, _KEY_VARIABLES)), None),
        "api_version": settings.get("apiVersion", "v1" if vendor == "vertex" else "v1beta"),
        "headers": settings.get("headers"),
        "params": params | settings.get("passthrough", {}),
    }
    if vendor == "vertex":
        native["project"] = settings.get("projectId") or _find_variable(
            config, "VERTEX_PROJECT_ID", "GOOGLE_PROJECT_ID"
        )
        native["location"] = settings.get("region") or _find_variable(config, "VERTEX_REGION")
    return {key: value for key, value in native.items() if value}


def _translate_bedrock(model_name: str, config: ConfigNode) -> dict[str, Any]:
    settings = read_model_settings(config, (*COMMON_KEYS, *_BEDROCK_KEYS), "bedrock", _UNSUPPORTED_KEYS)
    config["inferenceConfig"].get_fields()
    settings |= settings.get("inferenceConfig", {})
    has_sampling = not FIXED_SAMPLING_CLAUDE.search(model_name)
    stop_sequences = settings.get("stopSequences") or settings.get("stop")
    params = {"inferenceConfig": {"stopSequences": stop_sequences}} if stop_sequences else {}
    if "additionalModelRequestFields" in settings:
        params["additionalModelRequestFields"] = settings["additionalModelRequestFields"]
    native = {
        "type": "bedrock",
        "model": model_name,
        "region": settings.get("region") or _find_variable(config, "AWS_BEDROCK_REGION") or "us-east-1",
        "profile": settings.get("profile"),
        "temperature": settings.get("temperature") if has_sampling else None,
        "top_p": settings.get("topP", settings.get("top_p")) if has_sampling else None,
        "max_tokens": settings.get("maxTokens")
        or settings.get("max_tokens")
        or settings.get("max_new_tokens"),
        "params": params or None,
    }
    return {key: value for key, value in native.items() if value is not None}


def _find_variable(config: ConfigNode, *names: str) -> str | None:
    """Return the setting for the first of `names` that is set in the config's `env` or the environment."""
    name = next(filter(config.context.is_variable_set, names), None)
    return name and (config.context.env.get(name) or f"${{{name}}}")
