"""Translate a promptfoo provider that is a model API: its vendor, connection and parameters."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from errorbar.suite.promptfoo.nodes import ConfigNode
from errorbar.suite.promptfoo.nunjucks import translate_setting
from errorbar.templates import format_as_text, is_template

_OPENAI_COMPATIBLE_VENDORS = {
    "cerebras": ("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "fireworks": ("https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "perplexity": ("https://api.perplexity.ai", "PERPLEXITY_API_KEY"),
    "togetherai": ("https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "xai": ("https://api.x.ai/v1", "XAI_API_KEY"),
}
VENDORS = ("openai", "anthropic", "azure", "azureopenai", "ollama", *_OPENAI_COMPATIBLE_VENDORS)

_APIS = {"chat": "chat", "messages": "chat", "responses": "responses"}
_APIS |= {"embedding": "embeddings", "embeddings": "embeddings"}
_UNSUPPORTED_APIS = re.compile(
    r"completion|assistant|moderation|realtime|image|video|tts|speech|transcription|live|voice|decisions"
    r"|chatkit|agents(-api)?|codex(-sdk|-app-server|-desktop|-security)?|foundry-agent|claude-(agent-sdk|code)"
)
# In promptfoo's order of precedence. A variable that ends in HOST has no URL scheme.
_BASE_URL_VARIABLES = {
    "openai": ("OPENAI_API_HOST", "OPENAI_API_BASE_URL", "OPENAI_BASE_URL"),
    "anthropic": ("ANTHROPIC_BASE_URL",),
    "azure": (
        *("AZURE_API_BASE_URL", "AZURE_OPENAI_API_BASE_URL", "AZURE_OPENAI_BASE_URL"),
        *("AZURE_API_HOST", "AZURE_OPENAI_API_HOST"),
    ),
    "ollama": ("OLLAMA_BASE_URL",),
    "mistral": ("MISTRAL_API_HOST", "MISTRAL_API_BASE_URL"),
    "fireworks": ("FIREWORKS_API_BASE_URL",),
}
_KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "azure": ("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
    "ollama": ("OLLAMA_API_KEY",),
} | {vendor: (variable,) for vendor, (_, variable) in _OPENAI_COMPATIBLE_VENDORS.items()}
_NATIVE_URL_VARIABLES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")
_SAMPLING_VARIABLES = ["TEMPERATURE", "MAX_TOKENS", "MAX_COMPLETION_TOKENS", "TOP_P", "TOP_K"]
_SAMPLING_VARIABLES += ["PRESENCE_PENALTY", "FREQUENCY_PENALTY"]

_CONNECTION_KEYS = ("apiKey", "apiKeyEnvar", "apiBaseUrl", "apiHost", "apiVersion", "headers", "organization")
COMMON_KEYS = (
    "cost",
    "inputCost",
    "outputCost",
    "model",
    "maxRetries",
    "timeout",
    "maxConcurrency",
    "apiKeyRequired",
    "omitDefaults",
    "showThinking",
)
_SAMPLING_SETTINGS = {"temperature": "temperature", "top_p": "top_p", "max_tokens": "max_tokens"}
_SETTINGS = {
    "chat": _SAMPLING_SETTINGS
    | {"max_completion_tokens": "max_tokens", "reasoning_effort": "reasoning_effort"},
    "responses": {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}
    | {"reasoning_effort": "reasoning_effort"},
    "anthropic": _SAMPLING_SETTINGS,
    "ollama": {"temperature": "temperature", "top_p": "top_p", "num_predict": "max_tokens"},
    "embeddings": {"dimensions": "dimensions"},
}
_COMMON_PARAMS = ("seed", "stop", "presence_penalty", "frequency_penalty")
_OPENAI_PARAMS = (
    *("service_tier", "user", "metadata", "store", "tools", "tool_choice", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_PARAMS = {
    "chat": (*_COMMON_PARAMS, "response_format", "verbosity", "reasoning", *_OPENAI_PARAMS),
    "responses": (
        *("instructions", "reasoning", "truncation", "response_format", "verbosity", "parallel_tool_calls"),
        *("max_tool_calls", "include", "previous_response_id", *_OPENAI_PARAMS),
    ),
    "anthropic": ("top_k", "stop_sequences", "thinking", "metadata", "service_tier", "tools", "tool_choice"),
    "ollama": _COMMON_PARAMS,
    "embeddings": (),
}
_MODEL_HINTS = dict.fromkeys(("functions", "function_call"), "Use 'tools' and 'tool_choice'.")
_MODEL_HINTS |= dict.fromkeys(("functionToolCallbacks", "mcp", "tool_resources", "modalities", "audio"), "")
_MODEL_HINTS |= dict.fromkeys(("beta", "cache_control", "effort", "output_format", "dataSources"), "")
_VENDOR_HINTS = {
    "azure": dict.fromkeys(
        (
            *("systemPrompt", "data_sources", "deployment_id", "modelName", "isClaudeOpus47OrLater"),
            *("azureClientId", "azureClientSecret", "azureTenantId", "azureAuthorityHost", "azureTokenScope"),
        ),
        "",
    ),
    "xai": {"region": "Set 'apiBaseUrl'."},
}
_VENDOR_PARAMS = {
    "openrouter": ("provider", "models", "route", "transforms"),
    "groq": ("reasoning_format", "include_reasoning", "compound_custom", "search_settings"),
    "mistral": ("random_seed", "safe_prompt", "parallel_tool_calls"),
    "xai": ("search_parameters",),
    "perplexity": (
        *("search_domain_filter", "search_recency_filter", "return_related_questions", "return_images"),
        *("search_after_date_filter", "search_before_date_filter", "web_search_options"),
    ),
}
_FORWARDING_VENDORS = ("togetherai", "cerebras")
"""The vendors to which promptfoo sends every config key that it does not know."""
_OLLAMA_OPTIONS = (
    *("num_predict", "temperature", "top_p", *_COMMON_PARAMS, "num_keep", "top_k", "min_p", "typical_p"),
    *("repeat_last_n", "repeat_penalty", "num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap"),
    *("num_thread", "draft_num_predict", "mirostat", "mirostat_tau", "mirostat_eta", "tfs_z"),
)
_OLLAMA_FIELDS = ("think", "keep_alive", "format", "truncate", "tools")
_OLLAMA_HINTS = dict.fromkeys(("system", "template", "raw", "suffix"), "Use ollama:chat, with a chat prompt.")
_O_SERIES_MODEL = re.compile(r"(^|/)(ft:)?o[134]")
_GPT_6_MODEL = re.compile(r"(^|[/-])gpt-6([.-]|$)")
_REASONING_MODEL = re.compile(
    r"(^|/)(ft:)?(o[134]|gpt-5|gpt-daybreak-|gpt-rosalind-research|codex-mini-latest)"
)
FIXED_SAMPLING_CLAUDE = re.compile(
    r"claude-(opus-4-[78](?!\d)|mythos-preview|([a-z][a-z0-9]*-){1,5}([5-9]|[1-9]\d)(?![a-z0-9]))"
)


def translate_model(name: str, config: ConfigNode, id_node: ConfigNode) -> dict[str, Any]:
    """Return the native settings for a model provider such as `openai:chat:my-model`."""
    vendor, api, model_name = _parse_provider_id(name, config, id_node)
    dialect = vendor if vendor in ("anthropic", "ollama") and api == "chat" else api
    kind = "embeddings" if api == "embeddings" else "anthropic" if vendor == "anthropic" else "openai"
    native: dict[str, Any] = {"type": kind, "model": model_name} | (
        {"api": api} if api == "responses" else {}
    )
    passthrough_key = "extra_body" if vendor == "anthropic" else "passthrough"
    known_keys = [
        *_CONNECTION_KEYS,
        *COMMON_KEYS,
        *_SETTINGS[dialect],
        *_PARAMS[dialect],
        *(("isReasoningModel", "o1") if vendor == "azure" else ()),
        *((*_OLLAMA_OPTIONS, *_OLLAMA_FIELDS) if dialect == "ollama" else ()),
        passthrough_key,
    ]
    vendor_params = _VENDOR_PARAMS.get(vendor, ())
    if vendor in _FORWARDING_VENDORS:
        vendor_params = tuple(key for key in config.get_fields() if key not in (*known_keys, *_MODEL_HINTS))
    known_keys += vendor_params
    hints = (
        _MODEL_HINTS
        | _VENDOR_HINTS.get(vendor, {})
        | (_OLLAMA_HINTS if name.startswith("ollama:") and ":chat:" not in name else {})
    )
    settings = read_model_settings(config, known_keys, vendor, hints)
    for variable in (f"{vendor.upper()}_{suffix}" for suffix in _SAMPLING_VARIABLES):
        if id_node.context.is_variable_set(variable):
            id_node.report_error(
                f"{variable} is set, and only promptfoo reads it. Put it in the provider's config."
            )

    for key in ("apiKeyEnvar", "apiBaseUrl", "apiHost"):
        if not isinstance(settings.get(key, ""), str):
            raise config[key].make_error(f"{key!r} must be text.")
    for key in _list_dropped_settings(vendor, dialect, model_name, settings):
        if settings.pop(key, None) is not None:
            config[key].report_warning(f"{key!r} is not sent to {model_name}, as in promptfoo.")
    if (
        vendor == "azure"
        and api == "chat"
        and _is_reasoning_model(model_name, settings)
        and "max_tokens" in settings
    ):
        settings.setdefault("max_completion_tokens", settings.pop("max_tokens"))
    native |= _translate_connection(vendor, api, settings, id_node)
    if "maxRetries" in settings:
        native["retries"] = settings["maxRetries"]
    if not isinstance(passthrough := settings.get(passthrough_key, {}), dict):
        raise config[passthrough_key].make_error(f"{passthrough_key!r} must be a mapping.")
    ollama_keys = {*_OLLAMA_OPTIONS, *_OLLAMA_FIELDS, passthrough_key}.difference(
        _SETTINGS["ollama"], _COMMON_PARAMS
    )
    if dialect == "ollama" and not ollama_keys.isdisjoint(settings):
        return _convert_to_ollama_api(native, settings, passthrough)
    native |= {
        native_key: settings[promptfoo_key]
        for promptfoo_key, native_key in _SETTINGS[dialect].items()
        if promptfoo_key in settings
    }
    if dialect == "chat" and "max_tokens" in native:
        native["limit_name"] = (
            "max_completion_tokens" if "max_completion_tokens" in settings else "max_tokens"
        )
    params = {key: settings[key] for key in (*_PARAMS[dialect], *vendor_params) if key in settings}
    if dialect == "responses":
        params = _convert_responses_params(params)
    params |= passthrough
    if "tools" in params:
        native["tool_call_output"] = True
    return native | ({"params": params} if params else {})


def omits_default_temperature(settings: dict[str, Any]) -> bool:
    """Return whether promptfoo would send `temperature: 0` for the translated `settings`, which send none."""
    if settings["type"] not in ("openai", "anthropic") or "temperature" in settings | settings.get(
        "params", {}
    ):
        return False
    is_ollama = str(settings.get("base_url")).startswith("${OLLAMA_BASE_URL")
    return not (
        is_ollama
        or _is_reasoning_model(settings["model"], {})
        or FIXED_SAMPLING_CLAUDE.search(settings["model"])
    )


def _is_reasoning_model(model_name: str, settings: dict[str, Any]) -> bool:
    is_declared = settings.get("isReasoningModel") or settings.get("o1")
    return bool(is_declared or _REASONING_MODEL.search(model_name) or _GPT_6_MODEL.search(model_name))


def _list_dropped_settings(vendor: str, dialect: str, model_name: str, settings: dict[str, Any]) -> list[str]:
    """Return the settings that promptfoo does not send, because the model would reject them."""
    if dialect == "anthropic":
        return ["temperature", "top_p", "top_k"] if FIXED_SAMPLING_CLAUDE.search(model_name) else []
    if dialect not in ("chat", "responses"):
        return []
    dropped = ["reasoning"] if dialect == "chat" and not _O_SERIES_MODEL.search(model_name) else []
    if not _is_reasoning_model(model_name, settings):
        return dropped
    reasoning = settings.get("reasoning")
    effort = (reasoning.get("effort") if isinstance(reasoning, dict) else None) or settings.get(
        "reasoning_effort"
    )
    if _GPT_6_MODEL.search(model_name):
        dropped += [] if effort == "none" else ["temperature", "top_p"]
    else:
        dropped += (
            ["temperature", "top_p"]
            if dialect == "responses" and effort not in (None, "none")
            else ["temperature"]
        )
    return dropped if vendor == "azure" else [*dropped, "max_tokens"]


def _convert_responses_params(params: dict[str, Any]) -> dict[str, Any]:
    """Convert the parameters that promptfoo takes in the chat API's format to the Responses API's."""

    def flatten_tool(tool: Any) -> Any:
        is_nested = isinstance(tool, dict) and isinstance(tool.get("function"), dict)
        return {"type": "function"} | tool["function"] if is_nested else tool

    converted = {key: value for key, value in params.items() if key not in ("response_format", "verbosity")}
    text = {"verbosity": params["verbosity"]} if "verbosity" in params else {}
    if isinstance(response_format := params.get("response_format"), dict):
        text["format"] = {"type": response_format.get("type")}
        if response_format.get("type") == "json_schema":
            fields = response_format | (response_format.get("json_schema") or {})
            name = fields.get("name", "response_schema")
            text["format"] |= {"name": name, "schema": fields.get("schema"), "strict": True}
    if isinstance(params.get("tools"), list):
        converted["tools"] = list(map(flatten_tool, params["tools"]))
    if "tool_choice" in params:
        converted["tool_choice"] = flatten_tool(params["tool_choice"])
    return converted | ({"text": text} if text else {})


def _convert_to_ollama_api(
    native: dict[str, Any], settings: dict[str, Any], passthrough: dict[str, Any]
) -> dict[str, Any]:
    """Return the provider for Ollama's own API, for `settings` that only it takes."""
    options = {key: settings[key] for key in _OLLAMA_OPTIONS if key in settings}
    params = {key: settings[key] for key in _OLLAMA_FIELDS if key in settings} | passthrough
    params["options"] = options | (passthrough.get("options") or {})
    params.pop("stream", None)
    native = native | {"type": "ollama", "base_url": native["base_url"].removesuffix("/v1"), "params": params}
    return native | ({"tool_call_output": True} if "tools" in params else {})


def read_model_settings(
    config: ConfigNode, known_keys: Sequence[str], vendor: str, unsupported: Mapping[str, str]
) -> dict[str, Any]:
    """Return the translated value of each of `known_keys` that is set, and report the other keys."""
    config.report_unknown_keys(known_keys, f"{vendor} setting", unsupported)
    if config["showThinking"].value:
        config["showThinking"].report_warning("'showThinking' has no effect: checks never see reasoning.")
    return {
        key: _translate_static_setting(node)
        for key, node in config.get_fields().items()
        if node and key in known_keys
    }


def _parse_provider_id(name: str, config: ConfigNode, id_node: ConfigNode) -> tuple[str, str, str]:
    """Split the provider id `name` into the vendor, the API and the model name."""
    vendor, _, remainder = name.partition(":")
    vendor = "azure" if vendor == "azureopenai" else vendor
    first, _, tail = remainder.partition(":")
    if first in _APIS or (vendor, first) == ("ollama", "completion"):
        api, remainder = _APIS.get(first, "chat"), tail
    elif _UNSUPPORTED_APIS.fullmatch(first) or vendor == "azure":
        raise id_node.make_error(f"the provider '{vendor}:{first}' is not supported.")
    elif remainder.startswith("text-embedding"):
        api = "embeddings"
    else:
        version = re.match(r"gpt-(?!35)(\d+)(?:\.(\d+))?(?:-|$)", remainder) if vendor == "openai" else None
        api = "responses" if version and (int(version[1]), int(version[2] or 0)) >= (5, 6) else "chat"
    if not remainder and not config["model"]:
        raise id_node.make_error(f"{name!r} names no model, and errorbar has no default one.")
    return vendor, api, remainder or _translate_static_setting(config["model"])


def _translate_static_setting(node: ConfigNode) -> Any:
    value = translate_setting(node.resolve_data(load_files=True), node)
    if is_template(format_as_text(value)):
        node.report_error(
            f"a template in a model's {node.key!r} is not supported, except for {{{{ env.NAME }}}}."
        )
    return value


def _translate_connection(
    vendor: str, api: str, settings: dict[str, Any], id_node: ConfigNode
) -> dict[str, Any]:
    def resolve_variable(variable: str) -> str:
        return id_node.context.env.get(variable) or f"${{{variable}}}"

    def build_base_url(host: str) -> str:
        host = host if "://" in host else f"https://{host}"
        return host if vendor == "azure" else f"{host}/v1"

    native: dict[str, Any] = {}
    configured_url = (
        build_base_url(settings["apiHost"]) if "apiHost" in settings else settings.get("apiBaseUrl")
    )
    variable = next(filter(id_node.context.is_variable_set, _BASE_URL_VARIABLES.get(vendor, ())), None)
    if vendor == "ollama":
        ollama_url = id_node.context.env.get("OLLAMA_BASE_URL", "${OLLAMA_BASE_URL:-http://localhost:11434}")
        if configured_url and variable:
            id_node.report_warning("OLLAMA_BASE_URL is set, and overrides 'apiBaseUrl', as in promptfoo.")
        elif configured_url:
            ollama_url = re.sub(r"/(v1|api)/?$", "", configured_url)
        native["base_url"] = f"{ollama_url.rstrip('/')}/v1"
    elif configured_url:
        native["base_url"] = configured_url
    elif variable and (variable not in _NATIVE_URL_VARIABLES or variable in id_node.context.env):
        native["base_url"] = (
            build_base_url(resolve_variable(variable)) if "HOST" in variable else resolve_variable(variable)
        )
    elif vendor in _OPENAI_COMPATIBLE_VENDORS:
        native["base_url"] = _OPENAI_COMPATIBLE_VENDORS[vendor][0]

    # As in a native suite, a custom host receives an API key only if the config specifies one.
    is_custom_host = configured_url or variable in id_node.context.env
    key_variables = _KEY_VARIABLES[vendor]
    key = next(
        filter(id_node.context.is_variable_set, key_variables),
        key_variables[0] if vendor in _OPENAI_COMPATIBLE_VENDORS else None,
    )
    is_azure_host = vendor == "azure" and re.match(r"https://[\w.-]+\.azure\.com(/|$)", configured_url or "")
    if "apiKey" in settings:
        native["api_key"] = settings["apiKey"]
    elif "apiKeyEnvar" in settings:
        native["api_key"] = resolve_variable(settings["apiKeyEnvar"])
    elif key and (
        key in id_node.context.env or is_azure_host or ("base_url" in native and not is_custom_host)
    ):
        native["api_key"] = resolve_variable(key)

    headers = settings.get("headers", {})
    if "organization" in settings and isinstance(headers, dict):
        headers = {"OpenAI-Organization": settings["organization"]} | headers
    if vendor == "azure":
        version = settings.get("apiVersion", "preview" if api == "responses" else "2024-12-01-preview")
        native |= {"azure": "v1" if api == "responses" else "classic", "api_version": version}
    return native | ({"headers": headers} if headers else {})
