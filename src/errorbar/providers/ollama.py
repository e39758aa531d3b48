"""The provider for Ollama's own chat API, which takes options that its OpenAI-compatible API does not."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import decode_response, make_bad_response_error, make_model_error
from errorbar.providers.model_api import ChatModelEndpoint, VendorConfig
from errorbar.providers.url import ParsedUrl
from errorbar.records.exchange import Request, Response, Stop, TokenCount, ToolCall, Usage

_OLLAMA = VendorConfig(
    url="http://localhost:11434",
    url_variable="OLLAMA_BASE_URL",
    key_headers={"OLLAMA_API_KEY": "authorization"},
    key_variable="OLLAMA_API_KEY",
    domains=("ollama.com",),
)
_STOPS: dict[str, Stop] = {"stop": "end", "length": "length"}


class _Function(Struct):
    name: str
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function


class _Message(Struct):
    content: str = ""
    thinking: str | None = None
    tool_calls: list[_ToolCall] = field(default_factory=list)


class _ChatResponse(Struct):
    message: _Message | None = None
    model: str | None = None
    done: bool = True
    done_reason: str = "stop"
    prompt_eval_count: TokenCount | None = None
    eval_count: TokenCount | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_ChatResponse)


class OllamaProvider(ChatModelEndpoint, kw_only=True):
    """A model served by Ollama's `/api/chat`. `params` can set `options`, such as `num_ctx`."""

    def _get_vendor(self) -> VendorConfig:
        return _OLLAMA

    def _build_endpoint(
        self, base_url: ParsedUrl, environ: Mapping[str, str]
    ) -> tuple[ParsedUrl, dict[str, str]]:
        return base_url.append_path("/api/chat"), {}

    def _build_static_fields(self) -> dict[str, Any]:
        options = {"temperature": self.temperature, "top_p": self.top_p}
        set_options = {name: value for name, value in options.items() if value is not None}
        return {"stream": False, "options": set_options, "think": self.reasoning_effort}

    def _build_request_body(self, request: Request, schema: dict[str, Any] | None) -> dict[str, Any]:
        if request.tools:
            raise ValueError("a suite's 'tools' need `type: openai` with Ollama's OpenAI-compatible URL.")
        body: dict[str, Any] = {
            "messages": [{"role": part.role, "content": part.content} for part in request.messages]
        }
        if request.seed is not None:
            body["options"] = {"seed": request.seed}
        return body | ({"format": schema} if schema and "format" not in self.params else {})

    def _parse_response(self, http_response: HttpResponse) -> Response:
        result = decode_response(http_response, _DECODER)
        if result.error:
            raise make_model_error(http_response, error=result.error)
        if result.message is None or not result.done:
            raise make_bad_response_error(http_response, "the response has no complete message")
        calls = tuple(
            ToolCall(call.function.name, call.function.arguments) for call in result.message.tool_calls
        )
        stop = _STOPS.get(result.done_reason, "other")
        return Response(
            result.message.content,
            reasoning=result.message.thinking,
            usage=Usage(input_tokens=result.prompt_eval_count, output_tokens=result.eval_count),
            model=result.model,
            stop="tools" if calls and stop == "end" else stop,
            stop_reason=result.done_reason,
            tool_calls=calls,
        )

    def get_limit_setting_name(self) -> str:
        return "num_predict"
