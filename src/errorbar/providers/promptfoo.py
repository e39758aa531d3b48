"""Providers for code written for promptfoo: scripts, `call_api` functions and `callApi` classes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from errorbar.processes.javascript import JavaScriptFunction
from errorbar.processes.node_pool import JavaScriptError
from errorbar.provider_errors import ProviderError, format_error_excerpt
from errorbar.providers.base import Provider
from errorbar.providers.command import CommandProvider
from errorbar.providers.response_parsing import encode_request, serialize_output
from errorbar.records.exchange import Request, Response, Usage
from errorbar.user_code import UserFunctionError, run_in_thread
from errorbar.user_code.variadic import VariadicFunction

_ANSI_ESCAPE = re.compile(r"\x1b(?:[@-Z\\-_]|\[[0-?]*[ -/]*[@-~])")
_USAGE_FIELD_NAMES = {"prompt": "input_tokens", "completion": "output_tokens", "cached": "cached_tokens"}


def format_prompt(request: Request) -> str:
    """Return the prompt as promptfoo passes it: plain text, or JSON text for a conversation."""
    if [message.role for message in request.messages] in ([], ["user"]):
        return request.prompt
    messages = [{"role": message.role, "content": message.content} for message in request.messages]
    return json.dumps(messages, indent=2, ensure_ascii=False)


def _build_arguments(
    request: Request, provider_id: str | None, params: dict[str, Any], suite_directory: Path
) -> list[Any]:
    options = {"id": provider_id, "config": {"basePath": str(suite_directory)} | params}
    context = {"vars": request.vars, "repeatIndex": request.trial, "test": {"vars": request.vars}}
    return [format_prompt(request), options, context]


def _parse_result(result: Any, *, text_only: bool = False) -> Response:
    if isinstance(result, dict) and result.get("error"):
        raise ValueError(result["error"])
    if not isinstance(result, dict) or "output" not in result:
        raise ValueError(
            f"expected a mapping with 'output' or 'error', found {format_error_excerpt(repr(result))}"
        )
    is_data = not isinstance(result["output"], str)
    if is_data and text_only:
        raise ValueError("the output is data, and `text_only` is set. Return it as JSON text")
    token_usage = result.get("tokenUsage") or result.get("token_usage")
    counts = (
        {name: token_usage.get(key) for key, name in _USAGE_FIELD_NAMES.items()}
        if isinstance(token_usage, dict)
        else None
    )
    metadata = result.get("metadata")
    return Response(
        serialize_output(result["output"]),
        usage=msgspec.convert(counts, Usage | None),
        cost_usd=msgspec.convert(result.get("cost"), float | None),
        # This flag tells promptfoo-style checks to parse the output back into data.
        scores={"output_is_data": 1} if is_data else {},
        metadata=msgspec.to_builtins(metadata, enc_hook=str, str_keys=True)
        if isinstance(metadata, dict)
        else {},
    )


class PromptfooEchoProvider(Provider, kw_only=True):
    """A provider that returns the prompt as its output."""

    shorthand: ClassVar[str] = "id"

    def prepare(self, request: Request) -> bytes:
        return encode_request(request)

    async def send(self, request: Request, prepared: bytes) -> Response:
        return Response(format_prompt(request), cost_usd=0)


class PromptfooPythonProvider(Provider, kw_only=True):
    """A Python function `call_api(prompt, options, context)`. `params` is its `options["config"]`."""

    shorthand: ClassVar[str] = "function"

    function: str
    params: dict[str, Any] = msgspec.field(default_factory=dict)
    text_only: bool = False

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        self._suite_directory = suite_directory
        self._function = VariadicFunction(self.function, suite_directory)

    def resolved(self) -> dict[str, Any]:
        return {"source": self._function.source_digest}

    def get_judge_identity(self) -> dict[str, Any]:
        return {"source": self._function.compute_code_digest()}

    def prepare(self, request: Request) -> bytes:
        return msgspec.json.encode([self.function, self.params]) + encode_request(request)

    async def send(self, request: Request, prepared: bytes) -> Response:
        arguments = _build_arguments(request, self.id, self.params, self._suite_directory)
        try:
            return _parse_result(
                await run_in_thread(self._function.call, arguments), text_only=self.text_only
            )
        except (UserFunctionError, ValueError) as error:
            raise ProviderError("crash", f"{self.function}: {error}") from None


class PromptfooJavaScriptProvider(Provider, kw_only=True):
    """A JavaScript or TypeScript file that exports a class with `callApi(prompt, context)`."""

    shorthand: ClassVar[str] = "function"
    isolation: ClassVar[str] = "modules reloaded in a separate process"

    function: str
    params: dict[str, Any] = msgspec.field(default_factory=dict)

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        self._suite_directory = suite_directory
        self._function = JavaScriptFunction(f"file://{self.function}", suite_directory, "provider")

    def resolved(self) -> dict[str, Any]:
        return {"source": self._function.file_digest}

    def prepare(self, request: Request) -> bytes:
        return msgspec.json.encode([self.function, self.params]) + encode_request(request)

    async def send(self, request: Request, prepared: bytes) -> Response:
        arguments = _build_arguments(request, self.id, self.params, self._suite_directory)
        try:
            return _parse_result((await self._function.call_async(arguments)).result)
        except (JavaScriptError, ValueError) as error:
            raise ProviderError("crash", f"{self.function}: {error}") from None


class PromptfooExecProvider(CommandProvider, kw_only=True):
    """A program whose last three arguments are the prompt, and its options and context as JSON."""

    params: dict[str, Any] = msgspec.field(default_factory=dict)

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        super().setup(suite_directory, environ)
        self._key_prefix += msgspec.json.encode(self.params)

    async def send(self, request: Request, prepared: bytes) -> Response:
        prompt, *json_arguments = _build_arguments(request, self.id, self.params, self._suite_directory)
        if "\0" in prompt:
            raise ProviderError("rejected", "a prompt that contains NUL cannot be a command argument")
        argv = [*self._program.argv, prompt, *map(json.dumps, json_arguments)]
        async with self.open_workspace(request, prepared) as context:
            response = await self._run_program(argv, b"", context)
        return msgspec.structs.replace(response, output=_ANSI_ESCAPE.sub("", response.output.strip()))
