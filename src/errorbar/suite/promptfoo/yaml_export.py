"""Write a translated suite as YAML that round-trips and contains no credential."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from errorbar.errors import InputError
from errorbar.parsing import yaml_files
from errorbar.parsing.data_files import read_document
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.suite.promptfoo.config import translate_config
from errorbar.suite.promptfoo.nunjucks import contains_credential, is_credential_variable

_FILE_REFERENCE = re.compile(
    r"file://|'promptfoo-(python|javascript|exec|prompt)'|not-promptfoo-python|require\("
)


class _SuiteDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_string(dumper: _SuiteDumper, text: str) -> yaml.ScalarNode:
    looks_typed = re.fullmatch(r"[-+.\d][-+.\deE]*|(?i:true|false|null)", text)
    style = "|" if "\n" in text else "'" if looks_typed else None
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, '"' if re.search("[\x85\u2028\u2029]", text) else style
    )


_SuiteDumper.add_representer(str, _represent_string)
_SuiteDumper.add_representer(
    float, lambda dumper, number: dumper.represent_scalar("tag:yaml.org,2002:float", repr(number))
)
_SuiteDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+e[-+]\d+$"), list("-0123456789")
)


def export_native_suite(config: Path, target: Path) -> tuple[str, list[str]]:
    """Return the YAML to write at `target`, and the variable names that replace its credentials."""
    document = read_document(config)
    if not isinstance(document, dict):
        raise SourceLocation(config, 1).make_error(
            "a promptfoo config is a mapping with 'providers' and 'tests'."
        )
    env = document["env"] if isinstance(document.get("env"), dict) else {}
    variables = [
        name
        for name, value in env.items()
        if "{{" not in str(value) and is_credential_variable(name, str(value))
    ]
    env |= {name: f"{{{{ env.{name} }}}}" for name in variables}
    suite, notices = translate_config(config, document, for_export=True)
    if target.parent.resolve() != config.parent.resolve() and _FILE_REFERENCE.search(repr(suite)):
        raise InputError(
            f"the suite has paths relative to {format_path(config)}. Write it to the same directory."
        )
    systems = [(str(settings["id"]), settings) for settings in suite["providers"]]
    systems += [(role, suite[role]) for role in ("grader", "embedder") if isinstance(suite.get(role), dict)]
    variables += [variable for name, settings in systems for variable in _replace_credentials(settings, name)]

    sections = (
        yaml.dump({key: value}, Dumper=_SuiteDumper, sort_keys=False, allow_unicode=True, width=110)
        for key, value in suite.items()
    )
    text = "".join(f"\n{section}" if section.count("\n") > 1 else section for section in sections)
    if yaml_files.parse_yaml(text) != suite:
        raise InputError(f"{format_path(config)} contains a value that does not round-trip through YAML.")
    comments = "".join(f"# {' '.join(notice.text.split())}\n" for notice in notices)
    return f"# Imported from {config.name}.\n{comments}{text}", variables


def _replace_credentials(settings: Any, name: str, path: tuple[str | int, ...] = ()) -> Iterator[str]:
    """Replace each literal credential in `settings` with `${NAME}`, and yield each name."""
    for key, value in list(settings.items() if isinstance(settings, dict) else enumerate(settings)):
        if isinstance(value, dict | list):
            yield from _replace_credentials(value, name, (*path, key))
        elif isinstance(value, str) and contains_credential((*path, key), value):
            variable = re.sub(r"\W+", "_", f"{name}_{key}", flags=re.ASCII).upper().lstrip("_0123456789")
            settings[key] = f"${{{variable}}}"
            yield variable
