"""Build a suite's providers, and combine them or its saved outputs with its prompts into variants."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from errorbar.errors import InputError, format_suggestion
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import find_files
from errorbar.parsing.location import SourceLocation
from errorbar.providers import PROVIDERS, Provider, VersionFiles
from errorbar.providers.capture.installation import intercept_calls
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.run import CEILING, FLOOR, VariantInfo
from errorbar.records.settings import RunOptions
from errorbar.suite.model import Case, ConfiguredSystem, SavedAnswers, Variant
from errorbar.suite.prompts import PromptTemplate
from errorbar.suite.secrets import SecretRegistry
from errorbar.suite.selection import select_by_name
from errorbar.suite.tools import ToolRegistry

ProviderEntry = tuple[dict[str, Any], SourceLocation]


def list_providers(
    entries: Sequence[Any], options: RunOptions, location: SourceLocation
) -> list[ProviderEntry]:
    """Return the settings and location of each provider. `options.use` overrides `entries`."""
    located_entries = [(spec, SourceLocation("--use")) for spec in options.use]
    located_entries = located_entries or [
        (entry, location.get_child(index)) for index, entry in enumerate(entries)
    ]
    providers: dict[str, ProviderEntry] = {}
    for entry, entry_location in located_entries:
        settings = parse_provider_entry(entry, entry_location)
        if options.use and settings["id"] in providers:
            settings["id"] += f"-{len(providers) + 1}"
        if (name := str(settings["id"])) in providers:
            raise entry_location.make_error(f"two providers have the id {name!r}. Give each its own 'id'.")
        providers[name] = settings, entry_location
    return list(providers.values())


def load_system(
    provider_entry: ProviderEntry, suite_directory: Path, secrets: SecretRegistry
) -> ConfiguredSystem:
    """Build the system for `provider_entry`.

    A path in a flag is resolved against the working directory first, then `suite_directory`.
    """
    settings, location = provider_entry
    script = Path(str(settings.get("function", "")).rpartition(":")[0])
    from_flag = str(location.source).startswith("--")
    is_in_suite_directory = (
        script.suffix == ".py" and not script.exists() and (suite_directory / script).exists()
    )
    return build_system(
        settings,
        Path.cwd() if from_flag and not is_in_suite_directory else suite_directory,
        secrets,
        location,
    )


def build_live_variants(
    providers: list[ProviderEntry],
    prompts: list[PromptTemplate],
    tool_registry: ToolRegistry,
    options: RunOptions,
    suite_directory: Path,
    secrets: SecretRegistry,
) -> list[Variant]:
    selected_providers = select_by_name(
        "--provider", options.providers, providers, lambda entry: str(entry[0]["id"])
    )
    systems = [load_system(entry, suite_directory, secrets) for entry in selected_providers]
    if options.floor_and_ceiling:
        systems = [level for system in systems for level in build_floor_and_ceiling_systems(system)]
    variants = [
        build_variant(
            f"{system.id}/{prompt.id}" if len(prompts) > 1 else system.id,
            system,
            prompt,
            tool_registry,
            secrets,
        )
        for system in systems
        for prompt in select_by_name("--prompt", options.prompts, prompts, lambda prompt: prompt.id)
        if system.provider.only_prompts is None or prompt.id in system.provider.only_prompts
    ]
    if not variants:
        raise InputError("no selected provider has a selected prompt in its 'only_prompts'.")
    return variants


def list_prompt_ids(provider_entry: ProviderEntry, prompts: Sequence[PromptTemplate]) -> list[str]:
    """Return the ids of the prompts that the provider runs with."""
    (settings, location), known_ids = provider_entry, [prompt.id for prompt in prompts]
    if (setting := settings.get("only_prompts")) is None:
        return known_ids
    prompt_ids = convert_value(setting, list[str], location.get_child("only_prompts"))
    for prompt_id in set(prompt_ids).difference(known_ids):
        raise location.make_error(
            f"there is no prompt {prompt_id!r}. {format_suggestion(prompt_id, known_ids)}"
        )
    return [prompt_id for prompt_id in known_ids if prompt_id in prompt_ids]


def build_variant(
    name: str,
    system: ConfiguredSystem,
    prompt: PromptTemplate,
    tool_registry: ToolRegistry,
    secrets: SecretRegistry,
) -> Variant:
    config = system.config | secrets.redact_data(prompt.config | tool_registry.config)
    info = VariantInfo(name=name, config=config, harness=system.harness)
    return Variant(info=info, prompt=prompt, tool_registry=tool_registry, source=system)


def build_saved_variants(
    saved_answers: SavedAnswers,
    prompts: list[PromptTemplate],
    tool_registry: ToolRegistry,
    cases: list[Case],
    options: RunOptions,
) -> list[Variant]:
    """Build a variant for each name in `saved_answers`. Its prompt is used only as input for judges."""
    if options.use or options.prompts or options.floor_and_ceiling:
        raise InputError("--outputs grades saved answers, so flags that choose a system do not apply.")
    variants = []
    for name in select_by_name("--provider", options.providers, list(saved_answers), str):
        if missing := [case.id for case in cases if case.id not in saved_answers[name]]:
            raise InputError(
                f"{options.outputs}: {name!r} has no answer for {len(missing):,} of {len(cases):,} cases, "
                f"such as {missing[0]!r}. Add them, or choose cases with --filter or --tag."
            )
        matching_prompts = [
            prompt for prompt in prompts if len(prompts) == 1 or name.endswith(f"/{prompt.id}")
        ]
        answers_digest = compute_digest(
            encode_canonical_json(
                {case: [answer.response for answer in trials] for case, trials in saved_answers[name].items()}
            )
        )
        info = VariantInfo(
            name=name, config={"outputs": Path(options.outputs or "").name, "answers": answers_digest}
        )
        prompt = (
            matching_prompts[0] if matching_prompts else PromptTemplate("input", None, prompts[0].location)
        )
        variants.append(
            Variant(info=info, prompt=prompt, tool_registry=tool_registry, source=saved_answers[name])
        )
    return variants


_HARNESS_KEYS = ("timeout_s", "retries", "concurrency")
_FREE_FORM_KEYS = ("command", "setup", "teardown", "env", "params", "body", "query")


def parse_provider_entry(entry: Any, location: SourceLocation) -> dict[str, Any]:
    """Return `entry` as a mapping with a `type` and an `id`, expanding the `type:value` shorthand."""
    if isinstance(entry, str):
        kind, _, value = entry.partition(":")
        if value.startswith("//"):
            kind, value = "http", entry
        setting = _find_provider_class(kind, location).shorthand
        if not value:
            raise location.make_error(f"write {entry!r} as '{kind}:{setting.upper()}'.")
        entry = {"type": kind, setting: value}
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise location.make_error(f"a provider needs a 'type': one of {', '.join(PROVIDERS.get_names())}.")
    shorthand = _find_provider_class(entry["type"], location.get_child("type")).shorthand
    if entry.get("id") is not None:
        return entry
    # A URL or a command line can contain a secret, and ids are never redacted.
    default_id = entry.get(shorthand) if shorthand in ("model", "function") else None
    return entry | {
        "id": default_id if isinstance(default_id, str) and "${" not in default_id else entry["type"]
    }


def build_system(
    settings: dict[str, Any], suite_directory: Path, secrets: SecretRegistry, location: SourceLocation
) -> ConfiguredSystem:
    kind = settings["type"]
    resolved_settings = secrets.resolve_variables(
        {key: value for key, value in settings.items() if key != "type"}, location
    )
    provider = convert_value(resolved_settings, _find_provider_class(kind, location), location)
    if provider.side_effects:
        provider.retries, provider.count_as_failure = 0, ["timeout", "crash"]
    is_captured = provider.capture and provider.isolation == "none" and not provider.is_model
    try:
        with intercept_calls() if is_captured else contextlib.nullcontext():
            provider.setup(suite_directory, os.environ)
    except ValueError as error:
        raise location.make_error(secrets.redact_text(str(error))) from None
    secrets.add(provider.credentials())
    config = {"type": kind, **msgspec.to_builtins(provider), **provider.resolved()}
    # An environment variable in these settings may be a secret regardless of its name.
    config |= {
        name: secrets.mask_variables(settings[name])
        for name in _FREE_FORM_KEYS
        if "${" in str(settings.get(name))
    }
    if isinstance(provider.version, VersionFiles):
        config["version"] = _digest_files(provider.version, suite_directory, location.get_child("version"))
    for name in ("id", "api_key", "price", "capture", "only_prompts", *_HARNESS_KEYS):
        config.pop(name, None)
    if "timeout" in provider.count_as_failure:
        config["timeout_s"] = provider.timeout_s
    return ConfiguredSystem(
        id=provider.id or kind,
        provider=provider,
        config=secrets.redact_data(config),
        harness={name: getattr(provider, name) for name in _HARNESS_KEYS} | provider.describe_harness(),
        location=location,
    )


def build_floor_and_ceiling_systems(system: ConfiguredSystem) -> tuple[ConfiguredSystem, ConfiguredSystem]:
    floor_provider = system.provider.copy_with_minimum_resources()
    if floor_provider is None:
        raise system.location.make_error(
            f"--floor-and-ceiling needs 'resources' with a floor and a ceiling on {system.id}."
        )
    floor = replace(
        system,
        id=system.id + FLOOR,
        provider=floor_provider,
        config=system.config | {"resources": msgspec.to_builtins(floor_provider).get("resources")},
        harness=system.harness | floor_provider.describe_harness(),
    )
    return floor, replace(system, id=system.id + CEILING)


def _find_provider_class(kind: str, location: SourceLocation) -> type[Provider]:
    try:
        return PROVIDERS.find(kind)
    except ValueError as error:
        raise location.make_error(str(error)) from None


def _digest_files(version: VersionFiles, suite_directory: Path, location: SourceLocation) -> str:
    files = sorted(
        {path for pattern in version.files for path in find_files(pattern, suite_directory, location)}
    )
    return compute_digest(
        encode_canonical_json(
            [(os.path.relpath(path, suite_directory), compute_digest(path.read_bytes())) for path in files]
        )
    )
