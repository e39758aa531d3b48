"""Detect a promptfoo config. Detection runs for every suite, so the translator is imported lazily."""

from pathlib import Path
from typing import Any, NamedTuple

lazy from errorbar.suite.promptfoo.config import translate_config

CONFIG_FILES = ("promptfooconfig.yaml", "promptfooconfig.yml", "promptfooconfig.json")

_NATIVE_KEYS = frozenset({"defaults", "repeat", "concurrency", "samples", "splits"})
_PROMPTFOO_KEYS = frozenset(
    {"defaultTest", "evaluateOptions", "commandLineOptions", "assertionTemplates", "outputPath", "sharing"}
    | {"targets", "scenarios", "redteam", "derivedMetrics", "nunjucksFilters"}
)
_PROVIDER_KEYS = frozenset({"id", "label", "config", "transform", "delay", "prompts"})
_PROVIDER_PREFIXES = ("echo", "file://", "azure:", "ollama:", "openrouter:", "groq:", "google:")


class Notice(NamedTuple):
    """A message about how a config was translated."""

    text: str
    judge_role: str | None = None
    """The judge that it concerns. It does not apply if a flag names that judge."""


def is_promptfoo_config(path: Path, document: dict[str, Any]) -> bool:
    """Detect a promptfoo config by its file name, its schema URL, or keys that a native suite lacks."""
    providers_value = document.get("providers")
    providers = providers_value if isinstance(providers_value, list) else [providers_value]
    if _NATIVE_KEYS & document.keys() or any(
        isinstance(provider, dict) and "type" in provider for provider in providers
    ):
        return False
    if path.name.startswith("promptfooconfig") or any(map(_is_promptfoo_provider, providers)):
        return True
    if path.stem == "errorbar" or "suite" in document:
        return False
    if _PROMPTFOO_KEYS & document.keys():
        return True
    with path.open("rb") as file:
        return b"promptfoo.dev/config-schema" in file.read(256)


def _is_promptfoo_provider(provider: Any) -> bool:
    if isinstance(provider, dict):
        name = str(provider.get("id"))
        return provider.keys() <= _PROVIDER_KEYS and (":" in name or name in ("echo", "http", "https"))
    return isinstance(provider, str) and provider.startswith(_PROVIDER_PREFIXES)


def convert_to_native_suite(path: Path, document: dict[str, Any]) -> tuple[dict[str, Any], list[Notice]]:
    """Translate `document` if it is a promptfoo config; otherwise return it unchanged."""
    if not is_promptfoo_config(path, document):
        return document, []
    return translate_config(path, document)
