"""The wire formats with one text as their input: completions and embeddings, of several vendors."""

from typing import Any

import msgspec
from msgspec import Struct

from errorbar.providers.http_client import HttpResponse
from errorbar.providers.http_errors import decode_response, make_model_error
from errorbar.providers.message_parts import join_parts
from errorbar.records.exchange import Response, TokenCount, Usage
from errorbar.records.trace import TraceMessage

INPUT_KEYS = ("prompt", "input", "inputText", "texts", "message", "content", "requests")


class _TextUsage(Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount = 0
    total_tokens: TokenCount | None = None


class _TextChoice(Struct):
    text: str | None = None
    output_text: str | None = msgspec.field(name="outputText", default=None)
    finish_reason: str | None = None


class _TextResponse(_TextChoice):
    """The union of the text fields of OpenAI and of Bedrock's Llama, Mistral, Cohere and Titan models."""

    generation: str | None = None
    completion: str | None = None
    choices: list[_TextChoice] | None = None
    outputs: list[_TextChoice] | None = None
    results: list[_TextChoice] | None = None
    generations: list[_TextChoice] | None = None
    model: str | None = None
    usage: _TextUsage | None = None
    error: Any = None

    def get_choice(self) -> _TextChoice:
        return (self.choices or self.outputs or self.results or self.generations or [self])[0]

    def get_text(self) -> str:
        choice = self.get_choice()
        return self.generation or self.completion or choice.text or choice.output_text or ""


_DECODER = msgspec.json.Decoder(_TextResponse, strict=False)


def parse_response(http_response: HttpResponse) -> Response:
    """Parse `http_response`. The output of an embedding call is empty."""
    result = decode_response(http_response, _DECODER)
    if result.error:
        raise make_model_error(http_response, error=result.error)
    counts = result.usage or _TextUsage()
    input_tokens = counts.total_tokens if counts.prompt_tokens is None else counts.prompt_tokens
    usage = Usage(input_tokens=input_tokens, output_tokens=counts.completion_tokens)
    return Response(result.get_text(), usage=None if input_tokens is None else usage, model=result.model)


def parse_request(body: dict[str, Any]) -> list[TraceMessage]:
    value = next((body[key] for key in INPUT_KEYS if key in body), "")
    # An embedding request has a list of texts, or of lists of token ids.
    is_batch = isinstance(value, list) and all(isinstance(item, str | dict) for item in value)
    return [TraceMessage("user", _format_input(item)) for item in (value if is_batch else [value])]


def _format_input(item: Any) -> str:
    if isinstance(item, list):
        return "[tokens]"
    return join_parts(item.get("content", item).get("parts") if isinstance(item, dict) else item)


def merge_events(events: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    """Return the response body that a stream's `events` add up to, and whether the stream has ended."""
    chunks = msgspec.convert(events, list[_TextResponse], strict=False)
    body = {name: event[name] for event in events for name in ("model", "usage", "error") if event.get(name)}
    has_ended = any(chunk.get_choice().finish_reason for chunk in chunks)
    return body | {"text": "".join(chunk.get_text() for chunk in chunks)}, has_ended
