"""Load the base's providers, prompts and tools. This runs in the base process."""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from errorbar.errors import InputError
from errorbar.operations.base_runtime.matching import (
    find_edited_shared_vars,
    match_variants,
    restore_dropped_vars,
)
from errorbar.operations.base_runtime.protocol import (
    LoadRequest,
    LoadResult,
    SystemDescription,
    VariantDescription,
    VariantKey,
)
from errorbar.operations.base_runtime.proxies import BaseToolRegistry, BaseVariant
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.location import SourceLocation
from errorbar.providers import Provider
from errorbar.records.exchange import Message
from errorbar.suite import (
    Case,
    ConfiguredSystem,
    SecretRegistry,
    ToolRegistry,
    load_suite,
    read_suite_settings,
)
from errorbar.suite.outline import build_suite_outline
from errorbar.suite.prompts import read_prompts
from errorbar.suite.spec import PromptSpec
from errorbar.suite.variants import ProviderEntry, build_variant, list_prompt_ids, list_providers, load_system

_ENGINE_SETTINGS = (
    "timeout_s",
    "retries",
    "concurrency",
    "count_as_failure",
    "side_effects",
    "price",
    "capture",
)


def load_base(
    request: LoadRequest, secrets: SecretRegistry
) -> tuple[LoadResult, dict[str, ConfiguredSystem], ToolRegistry]:
    """Return the description of the base, with the systems and the tools that it describes."""
    path, options = request.suite_path, request.options
    location = SourceLocation(path if path.is_file() else "the suite")
    spec = request.spec or read_suite_settings(path)
    prompts = read_prompts(_map_prompts(spec.prompts, request), path.parent, location.get_child("prompts"))
    entries = {
        str(entry[0]["id"]): entry
        for entry in list_providers(spec.providers, options, location.get_child("providers"))
    }
    if not entries:
        raise location.make_error("the base has no providers.")
    candidates = [
        VariantKey(f"{name}/{prompt_id}" if len(prompts) > 1 else name, name, prompt_id)
        for name, entry in entries.items()
        for prompt_id in list_prompt_ids(entry, prompts)
    ]
    matches, notes = match_variants(
        request.head_variants, candidates, is_filtered=bool(options.providers or options.prompts)
    )
    tools = [replace(tool, function=_map_setting(tool.function, request)) for tool in spec.tools]
    tool_registry = ToolRegistry(tools, spec.max_tool_rounds, path.parent, location.get_child("tools"))
    systems = {
        name: _load_system(entries[name], request, secrets)
        for name in dict.fromkeys(match.provider_id for match in matches.values())
    }
    for error in secrets.unset_errors:
        raise error

    outline, base_cases = None, tuple[Case, ...]()
    if path.is_file():
        suite_options = replace(options, providers=(), prompts=(), use=(), filters=(), tags=())
        try:
            suite = load_suite(path, suite_options, saved_answers={})
            outline, base_cases = build_suite_outline(suite), suite.all_cases
        except InputError as error:
            notes.append(f"The base's cases cannot be loaded, so changes to them are not listed: {error}")

    notes += [
        f"The base keeps its own value of the var {name!r}, which all cases share."
        for name in find_edited_shared_vars(request.cases, base_cases)
    ]

    prompts_by_id = {prompt.id: prompt for prompt in prompts}
    variants = {}
    for head_name, match in matches.items():
        prompt = prompts_by_id[match.prompt_id]
        info = build_variant(match.name, systems[match.provider_id], prompt, tool_registry, secrets).info
        info = replace(info, config=_restore_paths(info.config, request))
        variants[head_name] = VariantDescription(info, match.provider_id, prompt)
    result = LoadResult(
        systems={name: _describe_system(system, request) for name, system in systems.items()},
        variants=variants,
        tool_registry=BaseToolRegistry(tool_registry),
        vars_by_case=restore_dropped_vars(request.cases, base_cases),
        input_var_names=frozenset(name for case in base_cases for name in case.vars),
        notes=notes,
        outline=outline,
    )
    cases = [case for case in request.cases if case.id in request.selected_case_ids]
    for description in variants.values():
        _validate_requests(description, systems[description.provider_id], result, cases)
    return result, systems, tool_registry


def _load_system(entry: ProviderEntry, request: LoadRequest, secrets: SecretRegistry) -> ConfiguredSystem:
    settings, location = entry
    settings = settings | {
        name: _map_setting(settings[name], request)
        for name in ("function", "command", "setup", "teardown", "env", "version")
        if name in settings
    }
    system = load_system((settings, location), request.suite_path.parent, secrets)
    try:
        env = getattr(system.provider, "env", None)
        if isinstance(env, dict) and "PYTHONPATH" in env:
            env["PYTHONPATH"] = f"{request.guard_directory}{os.pathsep}{env['PYTHONPATH']}"
            system.provider.setup(request.suite_path.parent, os.environ)
        system.provider.require_credentials()
        system.provider.check_host()
    except ValueError as error:
        raise location.make_error(str(error)) from None
    return system


def _map_setting(value: Any, request: LoadRequest) -> Any:
    """Return `value` with each absolute path of head's files or interpreters replaced by the base's."""
    if isinstance(value, dict):
        return {key: _map_setting(item, request) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_setting(item, request) for item in value]
    if not isinstance(value, str):
        return value
    text = request.mapping.map_text(value)
    for original, prefix in request.overlay_prefixes.items():
        text = text.replace(f"{original}/bin/python", f"{prefix}/bin/python")
    # An unchanged value keeps its type, which may be a subclass of `str`.
    return value if text == value else text


def _restore_paths(config: dict[str, Any], request: LoadRequest) -> dict[str, Any]:
    return msgspec.json.decode(
        request.restore_paths(msgspec.json.encode(config).decode()), type=dict[str, Any]
    )


def _map_prompts(value: Any, request: LoadRequest) -> Any:
    """Return the prompt entries in `value` with their `file://` references mapped to the base."""
    if isinstance(value, list):
        return [_map_prompts(item, request) for item in value]
    if isinstance(value, PromptSpec):
        return replace(
            value, text=_map_prompts(value.text, request), messages=_map_prompts(value.messages, request)
        )
    if isinstance(value, Message):
        return replace(value, content=_map_prompts(value.content, request))
    return _map_setting(value, request) if isinstance(value, str) and value.startswith(FILE_PREFIX) else value


def _validate_requests(
    description: VariantDescription, system: ConfiguredSystem, result: LoadResult, cases: list[Case]
) -> None:
    variant = BaseVariant(
        info=description.info,
        prompt=description.prompt,
        tool_registry=result.tool_registry,
        source=system,
        vars_by_case=result.vars_by_case,
        input_var_names=result.input_var_names,
    )
    for case in cases:
        try:
            request = variant.build_request(case, 0, None)
            if system.provider.is_model and not request.messages:
                raise ValueError("a model needs a prompt.")
            variant.tool_registry.validate_case(case.tool_results, case.vars, ())
            system.provider.prepare(request)
        except ValueError as error:
            raise InputError(
                f"{variant.name} cannot run head's case {case.id!r}: {error} "
                "Keep what the base needs in the case until this change is merged."
            ) from None


def _describe_system(system: ConfiguredSystem, request: LoadRequest) -> SystemDescription:
    provider = system.provider
    return SystemDescription(
        config=_restore_paths(system.config, request),
        harness=system.harness,
        settings={"id": system.id} | {name: getattr(provider, name) for name in _ENGINE_SETTINGS},
        is_model=provider.is_model,
        isolation=provider.isolation,
        may_read_any_var=provider.may_read_any_var(),
        has_workspace=type(provider).open_workspace is not Provider.open_workspace,
        limit_setting_name=provider.get_limit_setting_name(),
    )
