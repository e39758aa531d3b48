"""Generate the JSON Schema of a suite file, for editors, from the classes that parse it."""

from typing import Any

import msgspec

from errorbar.checks import CHECKS
from errorbar.providers import PROVIDERS
from errorbar.suite.cases import NEGATION_PREFIX
from errorbar.suite.golden import GoldenDataset
from errorbar.suite.spec import CaseDefaults, CaseSpec, SuiteSpec, TurnSpec

_STRING_SCHEMA = {"type": "string"}


def build_suite_schema() -> dict[str, Any]:
    providers = {name: PROVIDERS.find(name) for name in PROVIDERS.get_names()}
    checks = {name: CHECKS.find(name) for name in CHECKS.get_names()}
    classes = [SuiteSpec, GoldenDataset, CaseSpec, *providers.values(), *checks.values()]
    references, definitions = msgspec.json.schema_components(classes)
    definitions_by_class = {
        kind: definitions[ref["$ref"].rpartition("/")[2]]
        for kind, ref in zip(classes, references, strict=True)
    }
    references_by_class = dict(zip(classes, references, strict=True))

    for definition in definitions.values():
        _widen_string_types(definition)
    for group, kinds, prefixes in (("provider", providers, [""]), ("check", checks, ["", NEGATION_PREFIX])):
        for kind in set(kinds.values()):
            names = [prefix + name for name in kinds if kinds[name] is kind for prefix in prefixes]
            properties = definitions_by_class[kind]["properties"]
            for name, setting in properties.items():
                properties[name] = {"anyOf": [setting, {"type": "string", "pattern": r"\{\{|\$\{"}]}
            properties["type"] = {"enum": names}
            definitions_by_class[kind]["required"] = ["type", *definitions_by_class[kind].get("required", [])]
        definitions[group] = {
            "anyOf": [_STRING_SCHEMA, *(references_by_class[kind] for kind in dict.fromkeys(kinds.values()))]
        }

    provider = {"$ref": "#/$defs/provider"}
    definitions_by_class[SuiteSpec]["properties"] |= {
        "providers": _build_array_schema(provider),
        "grader": provider,
        "embedder": provider,
        "tests": {
            "anyOf": [
                _STRING_SCHEMA,
                _build_array_schema({"anyOf": [_STRING_SCHEMA, references_by_class[CaseSpec]]}),
            ]
        },
    }
    for owner in (
        definitions_by_class[CaseSpec],
        definitions[CaseDefaults.__name__],
        definitions[TurnSpec.__name__],
    ):
        owner["properties"]["assert"] = _build_array_schema({"$ref": "#/$defs/check"})
    for document in (SuiteSpec, GoldenDataset):
        definitions_by_class[document]["patternProperties"] = {r"^(x-|\$schema$)": {}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "errorbar suite",
        "if": {"required": ["samples"]},
        "then": references_by_class[GoldenDataset],
        "else": references_by_class[SuiteSpec],
        "$defs": definitions,
    }


def _build_array_schema(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _widen_string_types(node: Any) -> None:
    """Allow numbers and booleans for strings: an editor parses `value: 30` as a number, not as "30"."""
    if isinstance(node, dict):
        if node.get("type") == "string":
            node["type"] = ["string", "number", "boolean"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _widen_string_types(child)
