"""A provider that adds promptfoo's steps around another: building the prompt, and reshaping the output."""

import contextlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from errorbar.parsing import yaml_files
from errorbar.parsing.text_values import parse_json
from errorbar.processes.javascript import JavaScriptFunction
from errorbar.processes.node_pool import JavaScriptError
from errorbar.processes.transforms import OutputTransform
from errorbar.provider_errors import ProviderError
from errorbar.providers import PROVIDERS
from errorbar.providers.base import Provider
from errorbar.providers.promptfoo import format_prompt
from errorbar.records.exchange import Message, Request, Response, ToolCall
from errorbar.templates import NUNJUCKS_MARKER, format_as_text, render_template
from errorbar.user_code.variadic import VariadicFunction

_JAVASCRIPT_REFERENCE = re.compile(r".+\.[cm]?[jt]s(:[\w$]+)?")
_VARIABLE_TAG = re.compile(r"(\{\{\s*(\w+)[^{}]*\}\})")


def parse_chat(text: str) -> tuple[Message, ...]:
    """Return the messages that `text` lists as JSON or YAML, or else one user message with `text`."""
    if text.lstrip().startswith("- role:"):
        try:
            messages = yaml_files.convert_scalars_to_text(yaml_files.parse_yaml(text))
        except yaml_files.YamlError as error:
            raise ValueError(f"it is {error}") from None
    elif re.match(r'\s*\[\s*\{.*"role"\s*:.*\]\s*$', text, re.DOTALL):
        messages = parse_json(text)
    else:
        return (Message("user", text),)
    return msgspec.convert(messages, tuple[Message, ...])


class PromptfooWrapperProvider(Provider, kw_only=True):
    """A wrapper of `provider` that builds its prompt, or reshapes its output, as promptfoo does."""

    shorthand: ClassVar[str] = "function"

    provider: dict[str, Any]
    function: Annotated[str | None, Meta(description="A function of `context` that returns the prompt.")] = (
        None
    )
    parse_chat: Annotated[bool, Meta(description="Read a rendered JSON or YAML prompt as messages.")] = False
    parse_json: Annotated[bool, Meta(description="Give code an output that is JSON as data.")] = False
    tool_call_output: Annotated[bool, Meta(description="Put the model's tool calls into the output.")] = False
    response_parser: Annotated[str | None, Meta(description="JavaScript of `json` and `text`.")] = None
    transform: Annotated[str | None, Meta(description="A function of `output` and `context`.")] = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        self._function: JavaScriptFunction | VariadicFunction | None = None
        self._parser, self._transform = None, None
        self._source_digests: dict[str, Any] = {}
        if self.function and _JAVASCRIPT_REFERENCE.fullmatch(self.function):
            self._function = JavaScriptFunction(f"file://{self.function}", suite_directory)
            self._source_digests["source"] = self._function.file_digest
        elif self.function:
            self._function = VariadicFunction(self.function, suite_directory)
            self._source_digests["source"] = self._function.source_digest
        if self.response_parser:
            parameters = ("json", "text", "context")
            self._parser = JavaScriptFunction(self.response_parser, suite_directory, "parser", parameters)
            self._source_digests["response_parser_source"] = self._parser.file_digest
        if self.transform:
            self._transform = OutputTransform(self.transform, suite_directory)
            self._source_digests["transform_source"] = self._transform.identity[1]
        self._messages_by_vars: dict[str, tuple[Message, ...]] = {}
        settings = dict(self.provider)
        self._inner = msgspec.convert(settings, PROVIDERS.find(str(settings.pop("type", None))), strict=False)
        self._inner.setup(suite_directory, environ)
        # The cache stores the reshaped output, so its key must include the steps that produce it.
        output_steps = [self.parse_json, self.tool_call_output, self.response_parser, self.transform]
        self._key_prefix = (
            msgspec.json.encode([output_steps, self._source_digests]) if any(output_steps) else b""
        )
        if self._inner.is_model and self.version is None and not (self.transform or "").startswith("file://"):
            self.version = "model"  # The cache key includes the entire request, so caching is safe.

    def resolved(self) -> dict[str, Any]:
        public_settings = {key: value for key, value in self.provider.items() if key not in ("api_key", "id")}
        return self._source_digests | {"provider": public_settings | self._inner.resolved()}

    def credentials(self) -> list[str]:
        return self._inner.credentials()

    def require_credentials(self) -> None:
        self._inner.require_credentials()

    def get_limit_setting_name(self) -> str:
        return self._inner.get_limit_setting_name()

    def prepare(self, request: Request) -> bytes:
        # A transform can read vars that the request does not contain.
        variables = msgspec.json.encode(request.vars) if self._transform else b""
        prefix = self._key_prefix and self._key_prefix + variables + b"\n"
        return prefix + self._inner.prepare(self._build_request(request))

    async def send(self, request: Request, prepared: bytes) -> Response:
        request = self._build_request(request)
        response = await self._inner.send(
            request, prepared.partition(b"\n")[2] if self._key_prefix else prepared
        )
        if not self._key_prefix or response.stop == "refusal":
            return response
        try:
            output = await self._reshape_output(request, response)
        except (JavaScriptError, ValueError) as error:
            raise ProviderError("crash", str(error)) from None
        scores = {} if isinstance(output, str) else {"output_is_data": 1}
        other_scores = {name: value for name, value in response.scores.items() if name != "output_is_data"}
        return replace(response, output=format_as_text(output), scores=other_scores | scores)

    async def close(self) -> None:
        await self._inner.close()

    async def _reshape_output(self, request: Request, response: Response) -> Any:
        output: Any = response.output
        if self.tool_call_output and response.tool_calls:
            output = _format_tool_calls(output, response.tool_calls, self.provider)
        elif self._parser:
            data = None
            with contextlib.suppress(ValueError):
                data = json.loads(output)
            output = (await self._parser.call_async([data, output, {"response": {"data": data}}])).result
            if isinstance(output, dict) and output.get("error"):
                raise ValueError(f"the response parser returned the error {output['error']!r}")
            if isinstance(output, dict) and "output" in output:
                output = output["output"]
            if output is None:
                raise ValueError("the response parser returned no value")
        elif self.parse_json or response.scores.get("output_is_data"):
            with contextlib.suppress(ValueError):
                output = json.loads(output)
        if self._transform:
            context = {"vars": request.vars, "prompt": {"raw": format_prompt(request)}}
            output = await self._transform.apply(output, context)
        return output

    def _build_request(self, request: Request) -> Request:
        if self._function:
            # Built once per case, so that the request that is sent matches its cache key.
            key = format_as_text(request.vars)
            if key not in self._messages_by_vars:
                self._messages_by_vars[key] = self._call_prompt_function(request.vars)
            messages = self._messages_by_vars[key]
        elif self.parse_chat and [message.role for message in request.messages] == ["user"]:
            try:
                messages = parse_chat(request.prompt)
            except ValueError as error:
                raise ValueError(f"the rendered prompt is not a valid list of messages: {error}.") from None
        else:
            return request
        prompt = next((part.content for part in reversed(messages) if part.role == "user"), "")
        return replace(request, prompt=prompt, messages=messages)

    def _call_prompt_function(self, variables: dict[str, Any]) -> tuple[Message, ...]:
        assert self._function
        name = self._inner.id
        context = {"vars": variables, "provider": {"id": name, "label": name}, "config": {}}
        try:
            # In a thread, because an async function needs an event loop of its own.
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(self._function.call, [context]).result()
        except (Exception, SystemExit) as error:
            raise ValueError(f"{self.function} raised {type(error).__name__}: {error}") from None
        if isinstance(result, dict) and "prompt" in result and not result.get("config"):
            result = result["prompt"]
        try:
            messages = (
                parse_chat(result)
                if isinstance(result, str)
                else msgspec.convert(result, tuple[Message, ...])
            )
        except ValueError as error:
            raise ValueError(f"{self.function} must return text or a list of messages: {error}.") from None
        return tuple(
            replace(part, content=_render_variable_tags(part.content, variables)) for part in messages
        )


def _render_variable_tags(text: str, variables: dict[str, Any]) -> str:
    """Render `text` if it has a tag that names a var and that no var's value contains."""
    data = format_as_text(variables)
    tags = [(tag, name) for tag, name in _VARIABLE_TAG.findall(text) if name in variables]
    if all(tag in data for tag, _ in tags):
        return text
    if any(tag in data for tag, _ in tags):
        raise ValueError("a prompt function returned both a template and a var that contains one.")
    return render_template(NUNJUCKS_MARKER + text, variables)


def _format_tool_calls(text: str, calls: tuple[ToolCall, ...], settings: dict[str, Any]) -> Any:
    """Return the output that promptfoo builds from `text` and `calls` for the API in `settings`."""
    if settings["type"] == "anthropic":
        blocks = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in calls
        ]
        return "\n\n".join(filter(None, [text, *map(format_as_text, blocks)]))
    functions = [{"name": call.name, "arguments": format_as_text(call.arguments)} for call in calls]
    pairs = list(zip(calls, functions, strict=True))
    if settings.get("api") == "responses":
        items = [{"type": "function_call", "call_id": call.id} | function for call, function in pairs]
        return "\n".join(filter(None, [text, *map(format_as_text, items)]))
    if settings["type"] == "ollama":
        tool_calls: list[dict[str, Any]] = [{"function": function} for function in functions]
        return {"content": text, "tool_calls": tool_calls} if text else tool_calls
    tool_calls = [{"id": call.id, "type": "function", "function": function} for call, function in pairs]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls} if text else tool_calls
