"""The parts of a suite that apply to traces: its default checks, and how its cases hold a user's input."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from errorbar.errors import InputError
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import FILE_PREFIX, find_files
from errorbar.parsing.location import SourceLocation
from errorbar.records.exchange import Message
from errorbar.records.settings import RunOptions
from errorbar.suite.cases import LocatedCaseSpec, build_cases, read_tests, read_vars, render_turns
from errorbar.suite.load import get_suite_name, load_judges, parse_suite_spec, read_suite_document
from errorbar.suite.prompts import INPUT_VARS, read_prompts
from errorbar.suite.secrets import SecretRegistry
from errorbar.suite.spec import CaseSpec
from errorbar.templates import find_template_variables, format_as_text

_VARIABLE = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}")

InputKey = tuple[str, ...]
"""A case's normalized user input. Cases with equal keys are duplicates."""


class TraceSuite:
    """A suite, loaded without its providers. It need not have any case."""

    def __init__(
        self,
        path: Path,
        options: RunOptions,
        input_var: str | None = None,
        document: dict[str, Any] | None = None,
        new_cases_path: Path | None = None,
    ) -> None:
        """Load the suite at `path`. Its `tests` may name `new_cases_path` before that file exists."""
        self.path, self.location = path, SourceLocation(path if document is None else "the suite")
        self._input_var, self._new_cases_path = input_var, new_cases_path
        document = document or read_suite_document(path)
        self.name = get_suite_name(document, path)
        self.spec, golden_specs = parse_suite_spec(document, options.metrics, self.location)
        self.secrets = SecretRegistry(os.environ)
        self.judges = load_judges(self.spec, options, path.parent, self.secrets, self.location)
        self._prompts = read_prompts(self.spec.prompts, path.parent, self.location.get_child("prompts"))
        self.loads_new_cases = False
        """Whether `tests` includes `new_cases_path`."""
        self.case_specs = [spec for spec, _ in golden_specs or self._read_case_specs()]
        self.case_var_names = {name for spec in self.case_specs for name in spec.vars}
        self._default_vars = read_vars(
            self.spec.defaults.vars, path.parent, self.location.get_child("defaults", "vars")
        )
        self.shared_vars = {
            name: value for name, value in self._default_vars.items() if name not in self.case_var_names
        }
        """The default vars that no case overrides."""

    def _read_case_specs(self) -> Iterator[LocatedCaseSpec]:
        tests, location = self.spec.tests or [], self.location.get_child("tests")
        entries = []
        for entry in tests if isinstance(tests, list) else [tests]:
            if isinstance(entry, str) and self._new_cases_path:
                pattern = os.path.normpath(self.path.parent / entry.removeprefix(FILE_PREFIX))
                if str(self._new_cases_path) == pattern or self._new_cases_path.full_match(pattern):
                    self.loads_new_cases = True
                    try:
                        find_files(entry, self.path.parent, location)
                    except InputError:
                        continue
            entries.append(entry)
        return read_tests(entries, self.path.parent, location, self._used_vars)

    @cached_property
    def _used_vars(self) -> set[str]:
        templates = [
            [prompt.config for prompt in self._prompts],
            self.spec.defaults.checks,
            self.spec.providers,
        ]
        return {*find_template_variables(templates), *(() if self.spec.prompts else INPUT_VARS)}

    @cached_property
    def _user_template(self) -> str | None:
        """The template of the first prompt's final user message."""
        templates = self._prompts[0].templates
        return templates[-1].content if templates and templates[-1].role == "user" else None

    @cached_property
    def input_vars(self) -> tuple[str, ...]:
        """The vars that hold the user's message. Empty if the suite does not show which they are."""
        if self._input_var:
            return (self._input_var,)
        if self._user_template:
            return tuple(sorted(set(find_template_variables(self._user_template)) - self.shared_vars.keys()))
        if names := [name for name in INPUT_VARS if name in self.case_var_names]:
            return (names[0],)
        candidates = self.case_var_names
        if len(candidates) > 1:
            candidates = candidates - set(find_template_variables(self.spec.defaults.checks))
        return tuple(candidates) if len(candidates) == 1 else () if candidates else (INPUT_VARS[0],)

    @property
    def needs_input_var(self) -> bool:
        """Whether a case must have vars for its first user message, as `turns` alone cannot hold it."""
        return bool(self._user_template) or not self.spec.prompts

    def extract_vars(self, text: str) -> dict[str, str] | None:
        """Return the `input_vars` for which the suite sends the user message `text`, or `None`."""
        values = self._match_user_template(text)
        if values.keys() >= set(self.input_vars):
            return {name: values[name] for name in self.input_vars}
        return {self.input_vars[0]: text} if len(self.input_vars) == 1 else None

    def _match_user_template(self, text: str) -> dict[str, str]:
        """Return the values that render the user template as `text`, or {} if there are none."""
        prefix, *segments = _VARIABLE.split((self._user_template or "").strip())
        text = text.strip() if prefix or segments[1:] != [""] else text
        if not segments or not text.startswith(prefix) or not text[len(prefix) :].endswith(segments[-1]):
            return {}
        values, rest = {}, text[len(prefix) :].removesuffix(segments[-1])
        for name, separator in zip(segments[:-2:2], segments[1:-2:2], strict=True):
            if not separator or separator not in rest:
                return {}
            values[name], _, rest = rest.partition(separator)
        return values | {segments[-2]: rest}

    def convert_conversation(self, messages: Sequence[Message]) -> dict[str, Any] | None:
        """Return the `vars` and `turns` of a case that sends the user's `messages`, or `None`."""
        texts = [message.content for message in messages if message.role == "user"]
        if self._user_template:
            variables, turns = self.extract_vars(texts[0]), texts[1:]
        elif self.spec.prompts:
            variables, turns = {}, texts
        else:
            variables, turns = self.extract_vars(texts[-1]), texts if len(texts) > 1 else []
        if variables is None:
            return None
        return {"vars": variables} | ({"turns": [{"user": text} for text in turns]} if turns else {})

    def compute_input_key(self, spec: CaseSpec) -> InputKey:
        variables = self._default_vars | spec.vars
        try:
            texts = render_turns(spec, variables)
        except ValueError:
            texts = [turn.user for turn in spec.turns]
        if self._user_template or not texts:
            texts[:0] = [text for name in self.input_vars for text in _list_user_texts(variables.get(name))]
        return tuple(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)

    def find_load_error(self, rows: Sequence[Mapping[str, Any]], location: SourceLocation) -> str | None:
        """Return why the suite could not load and render the cases in `rows`, or `None` if it can."""
        try:
            specs = [(convert_value(row, CaseSpec, location), location) for row in rows]
            defaults_location = self.location.get_child("defaults")
            for case in build_cases(
                specs, self.spec, defaults_location, self.path.parent, {}, self._used_vars
            ):
                for prompt in self._prompts:
                    prompt.render(case.vars)
        except (InputError, ValueError) as error:
            return str(error)
        return None


def _list_user_texts(value: Any) -> list[str]:
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return [format_as_text(item.get("content")) for item in value if item["role"] == "user"]
    return [format_as_text(value)]
