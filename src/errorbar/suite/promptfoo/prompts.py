"""Read promptfoo's `prompts`: texts, chats, prompt files and functions."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.parsing import yaml_files
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.text_values import parse_embedded_json
from errorbar.suite.promptfoo.nodes import (
    ConfigNode,
    is_javascript_file,
    is_python_file,
    split_function_reference,
)
from errorbar.suite.promptfoo.nunjucks import expand_env_references, map_strings, translate_template
from errorbar.templates import is_template

_FILE_NAME = re.compile(r"\S+\.(txt|md|j2|jsonl?|ya?ml|csv|py|[cm]?[jt]s|sh)(:\w+)?|[\w./-]*/\*+")
_UNSUPPORTED_PREFIXES = ("exec:", "portkey://", "langfuse://", "helicone://")
_ROLES = ("system", "developer", "user", "assistant")


class PromptfooPrompt(Struct, kw_only=True):
    """A text, chat or function prompt from a promptfoo config, with untranslated Nunjucks templates."""

    node: ConfigNode
    id: str
    text: str | None = None
    messages: list[dict[str, str]] | None = None
    function: str | None = None
    labels: tuple[str, ...] = ()
    """The names by which a provider's `prompts` can select it."""

    @property
    def templates(self) -> list[str]:
        return [self.text] if self.text else [message["content"] for message in self.messages or ()]

    def translate(self) -> dict[str, Any]:
        if self.messages is None:
            text = translate_template(self.text or "", self.node)
            # A config whose provider reads only vars has a blank prompt, which a native suite rejects.
            return {"id": self.id, "text": text if text.strip() else f"{{{{ {json.dumps(text)} }}}}"}
        parts = [part | {"content": translate_template(part["content"], self.node)} for part in self.messages]
        return {"id": self.id, "messages": parts}


def read_prompts(prompts_node: ConfigNode) -> list[PromptfooPrompt]:
    if not prompts_node:
        return [PromptfooPrompt(node=prompts_node, id="prompt1", text="{{prompt}}")]
    entries = prompts_node.list_items()
    if isinstance(prompts_node.value, dict):
        entries = [
            node.replace_value({"raw": raw_prompt, "label": node.value})
            for raw_prompt, node in prompts_node.get_fields().items()
        ]
    prompts: list[PromptfooPrompt] = []
    for number, entry in enumerate(entries, start=1):
        with prompts_node.context.collect_errors():
            names = (
                [entry[key] for key in ("id", "label", "raw")] if isinstance(entry.value, dict) else [entry]
            )
            labels = [name.get_text() for name in names if name]
            for prompt in _read_prompt_entry(entry, f"prompt{number}"):
                prompt.labels = (*labels, *(label.removeprefix(FILE_PREFIX) for label in labels))
                prompts.append(prompt)
    for prompt, name in zip(prompts, deduplicate_names([prompt.id for prompt in prompts]), strict=True):
        prompt.id = name
    return prompts


def deduplicate_names(names: list[str]) -> list[str]:
    unique_names: list[str] = []
    for name in names:
        candidates = (
            name if occurrence == 1 else f"{name}-{occurrence}" for occurrence in range(1, len(names) + 1)
        )
        unique_names.append(next(candidate for candidate in candidates if candidate not in unique_names))
    return unique_names


def _read_prompt_entry(entry: ConfigNode, default_id: str) -> Iterator[PromptfooPrompt]:
    label, raw_prompt = None, entry
    if isinstance(entry.value, dict):
        entry.report_unknown_keys(
            ("id", "raw", "label", "display"), "prompt key", {"config": "Set it on the provider."}
        )
        label_node = entry["label"] or (entry["id"] if entry["raw"] else entry["display"])
        label, raw_prompt = label_node.get_text() if label_node else None, entry["raw"] or entry["id"]
    text = raw_prompt.get_text()
    if text.startswith(_UNSUPPORTED_PREFIXES):
        raise raw_prompt.make_error(f"the prompt {text} is not supported. Use a text, a file or a function.")
    if not raw_prompt.is_file_reference and ("{" in text or not _FILE_NAME.fullmatch(text)):
        yield _parse_prompt_text(text, label or default_id, raw_prompt)
        return
    file, function = split_function_reference(expand_env_references(text, raw_prompt))
    for path in raw_prompt.replace_value(file).find_files():
        if not is_python_file(str(path)) and not is_javascript_file(str(path)):
            yield from _read_prompt_file(path, label or path.stem, raw_prompt)
        elif function or is_javascript_file(str(path)):
            reference = os.path.relpath(path, raw_prompt.context.directory) + (function and f":{function}")
            yield PromptfooPrompt(node=raw_prompt, id=label or function or path.stem, function=reference)
        else:
            raise raw_prompt.make_error(f"name the prompt's function, as in {FILE_PREFIX}{file}:make_prompt.")


def _read_prompt_file(path: Path, name: str, node: ConfigNode) -> Iterator[PromptfooPrompt]:
    text = node.read_file_text(path)
    if path.suffix == ".txt":
        texts = [part.strip() for part in re.split(r"(?m)^[^\S\n]*---[^\S\n]*$", text)]
    elif path.suffix == ".jsonl":
        texts = text.split("\n")
    elif path.suffix in (".md", ".j2", ".json"):
        texts = [text]
    elif path.suffix in (".yaml", ".yml"):
        yield _parse_data_prompt(node.read_document(path), name, node)
        return
    else:
        raise node.make_error(f"a prompt from {path.name} is not supported.")
    if not any(texts):
        raise node.make_error(f"{path.name} contains no prompt.")
    yield from (_parse_prompt_text(part, name, node) for part in texts if part)


def _parse_prompt_text(text: str, name: str, node: ConfigNode) -> PromptfooPrompt:
    if text.lstrip().startswith("- role:"):
        with contextlib.suppress(yaml_files.YamlError):
            return _parse_data_prompt(node.replace_value(yaml_files.parse_yaml(text)), name, node)
    if isinstance(data := parse_embedded_json(text), list | dict):
        return _parse_data_prompt(node.replace_value(data), name, node)
    if text.startswith(FILE_PREFIX):
        raise node.make_error("a prompt's text cannot start with file://.")
    return PromptfooPrompt(node=node, id=name, text=text)


def looks_like_chat(text: str) -> bool:
    return bool(re.match(r'\s*(- role:|\[\s*\{.*"role"\s*:)', text, re.DOTALL))


def _parse_data_prompt(document: ConfigNode, name: str, node: ConfigNode) -> PromptfooPrompt:
    data = document.resolve_data(load_files=True)
    if isinstance(data, list) and data and all(map(_is_message, data)):
        return PromptfooPrompt(node=node, id=name, messages=data)
    if isinstance(data, list) and any(isinstance(part, dict) and "role" in part for part in data):
        raise node.make_error(f"a message can have only a 'role' ({', '.join(_ROLES)}) and a text 'content'.")
    return PromptfooPrompt(node=node, id=name, text=_build_json_template(data))


def _build_json_template(data: Any) -> str:
    """Return a template for the JSON text of `data` after each of its strings is rendered."""
    templates: list[str] = []

    def replace_template(text: str) -> str:
        if not is_template(text):
            return text
        templates.append(f"{{% set field %}}{text}{{% endset %}}{{{{ field | dump }}}}")
        return "\0"

    parts = json.dumps(map_strings(data, replace_template), indent=2, ensure_ascii=False).split('"\\u0000"')
    return "".join(part + template for part, template in zip(parts, [*templates, ""], strict=True))


def matches_prompt_reference(prompt: PromptfooPrompt, reference: str) -> bool:
    """Return whether `reference` is a label of `prompt`, its part before a colon, or a prefix and `*`."""
    prefix = reference.removesuffix("*") if reference.endswith("*") else f"{reference}:"
    return any(label == reference or label.startswith(prefix) for label in prompt.labels)


def _is_message(part: Any) -> bool:
    has_message_keys = isinstance(part, dict) and part.keys() == {"role", "content"}
    return has_message_keys and part["role"] in _ROLES and isinstance(part["content"], str)
