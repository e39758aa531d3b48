"""Load a suite's prompts, and render them into messages with a case's vars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import FILE_PREFIX, find_files, is_document, read_document
from errorbar.parsing.location import SourceLocation, read_text
from errorbar.records.exchange import Message
from errorbar.suite.spec import PromptSpec
from errorbar.templates import format_as_text, render_template

INPUT_VARS = ("input", "prompt")
"""The vars that contain a case's input in a suite with no prompts, in order of precedence."""


class PromptTemplate(Struct, frozen=True):
    """A named sequence of message templates."""

    id: str
    templates: tuple[Message, ...] | None
    """If `None`, the case's input var is sent."""
    location: SourceLocation

    def render(self, variables: Mapping[str, Any]) -> tuple[Message, ...]:
        if self.templates is None:
            return _build_input_messages(variables)
        return tuple(
            [Message(part.role, render_template(part.content, variables)) for part in self.templates]
        )

    @property
    def config(self) -> dict[str, Any]:
        if self.templates is None:
            return {}
        if [part.role for part in self.templates] == ["user"]:
            return {"prompt": self.templates[0].content}
        return {"prompt": "\n".join(f"{part.role}: {part.content}" for part in self.templates)}


def read_prompts(
    entries: list[str | PromptSpec] | str, suite_directory: Path, location: SourceLocation
) -> list[PromptTemplate]:
    """Load the prompts in `entries`. If there are none, return one that sends each case's input."""
    prompts: list[PromptTemplate] = []
    for index, entry in enumerate([entries] if isinstance(entries, str) else entries):
        entry_location = location.get_child(index)
        name = f"prompt{index + 1}"
        if isinstance(entry, PromptSpec):
            prompts.append(
                PromptTemplate(
                    entry.id or name,
                    _read_spec_messages(entry, suite_directory, entry_location),
                    entry_location,
                )
            )
        elif entry.startswith(FILE_PREFIX):
            prompts += [
                PromptTemplate(path.stem, _read_file_messages(path, entry_location), entry_location)
                for path in find_files(entry, suite_directory, entry_location)
            ]
        else:
            prompts.append(PromptTemplate(name, (Message("user", entry),), entry_location))
    for prompt_index, prompt in enumerate(prompts):
        if not any(part.content.strip() for part in prompt.templates or ()):
            raise prompt.location.make_error("the prompt is empty.")
        if prompt.id in [earlier.id for earlier in prompts[:prompt_index]]:
            raise prompt.location.make_error(
                f"two prompts have the id {prompt.id!r}. Give each its own 'id'."
            )
    return prompts or [PromptTemplate("input", None, location)]


def _read_spec_messages(
    spec: PromptSpec, suite_directory: Path, location: SourceLocation
) -> tuple[Message, ...]:
    if (spec.text is None) == (spec.messages is None):
        raise location.make_error("a prompt needs either 'text' or 'messages'.")
    if spec.text and spec.text.startswith(FILE_PREFIX):
        return _read_file_messages(suite_directory / spec.text.removeprefix(FILE_PREFIX), location)
    messages = spec.messages or [Message("user", spec.text or "")]
    return tuple(
        Message(part.role, inline_file(part.content, suite_directory, location)) for part in messages
    )


def _read_file_messages(path: Path, location: SourceLocation) -> tuple[Message, ...]:
    if is_document(path):
        return convert_value(read_document(path, location), tuple[Message, ...], SourceLocation(path))
    return (Message("user", _read_file_text(path, location)),)


def inline_file(value: str, suite_directory: Path, location: SourceLocation) -> str:
    """Return the content of the file if `value` is a `file://` reference, or else `value`."""
    return (
        _read_file_text(suite_directory / value.removeprefix(FILE_PREFIX), location)
        if value.startswith(FILE_PREFIX)
        else value
    )


def _read_file_text(path: Path, location: SourceLocation) -> str:
    # The trailing newline that editors add is not content.
    return read_text(path, location).removesuffix("\n")


def _build_input_messages(variables: Mapping[str, Any]) -> tuple[Message, ...]:
    """Build messages from the var `input` or `prompt`, or from the only var.

    Other vars are never sent, because they may contain the expected answer.
    """
    name = next((name for name in INPUT_VARS if name in variables), None)
    if name is None and len(variables) != 1:
        return ()
    value = variables[name] if name else next(iter(variables.values()))
    if value is None:
        raise ValueError("the case's input is null.")
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if isinstance(value, list) and value and all(isinstance(part, dict) and "role" in part for part in value):
        try:
            return msgspec.convert(value, tuple[Message, ...])
        except msgspec.ValidationError as error:
            raise ValueError(f"the input is not a list of messages with a role and a text: {error}") from None
    return (Message("user", format_as_text(value)),)
