"""The provider for any HTTP endpoint, with JSON paths that select fields of its response."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import quote, unquote, urlencode

import msgspec
from msgspec import Meta, Struct

from errorbar.providers.app_stream import AppStream, StreamSettings
from errorbar.providers.base import Provider
from errorbar.providers.credentials import extract_credentials, is_credential, remove_credentials
from errorbar.providers.http_client import HttpResponse, HttpTransport
from errorbar.providers.http_errors import (
    UNTYPED_JSON_DECODER,
    decode_response,
    make_bad_response_error,
    make_endpoint_error,
)
from errorbar.providers.json_path import JsonPath
from errorbar.providers.response_parsing import encode_request, get_request_fields, parse_response_fields
from errorbar.providers.truncation import find_truncation
from errorbar.providers.url import ParsedUrl, validate_headers
from errorbar.records.exchange import Request, Response, Usage
from errorbar.templates import (
    NUNJUCKS_MARKER,
    find_template_variables,
    format_as_text,
    is_template,
    render_nested_templates,
    render_template,
)

_EXPRESSION = re.compile(r"\{\{(?:(?!\}\}).)*\}\}", re.DOTALL)
_EVENT_STREAM_TYPE = "text/event-stream"
_JSON_START = re.compile(r'\s*(\[\s*)?[{\[]\s*"')


class UsagePaths(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The JSON path of each token count in the response."""

    input_tokens: str | None = None
    output_tokens: str | None = None
    cached_tokens: str | None = None
    reasoning_tokens: str | None = None
    cache_write_tokens: str | None = None
    cache_write_1h_tokens: str | None = None


class HttpProvider(Provider, kw_only=True):
    """An HTTP endpoint. Templates can use the case's vars, and prompt, messages, trial and seed."""

    shorthand: ClassVar[str] = "url"
    isolation: ClassVar[str] = "separate server"

    url: str
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "POST"
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    query: dict[str, Any] = msgspec.field(default_factory=dict)
    body: Annotated[
        Any, Meta(description="Data, sent as JSON, or text. By default, the prompt, messages and vars.")
    ] = None
    output: Annotated[
        str | None, Meta(description="The path to the answer, such as data.text. By default, the whole body.")
    ] = None
    reasoning: Annotated[str | None, Meta(description="The path to the reasoning.")] = None
    model: Annotated[str | None, Meta(description="The path to the model's name.")] = None
    usage: UsagePaths = UsagePaths()
    tool_calls: Annotated[
        str | None,
        Meta(description="The path to the calls made, or to chat messages. End it in ? if it may be absent."),
    ] = None
    retrieved: Annotated[str | None, Meta(description="The path to the passages retrieved.")] = None
    scores: Annotated[
        str | dict[str, str] | None, Meta(description="The path to the scores, or a path for each by name.")
    ] = None
    cost_usd: Annotated[str | None, Meta(description="The path to the call's cost.")] = None
    stream: Annotated[
        bool | StreamSettings | None,
        Meta(description="Read server-sent events. By default, if the response's Content-Type says so."),
    ] = None

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        if "{%" in self.url or is_template("".join(re.split(r"[/?]", self.url)[:3])):
            raise ValueError("url takes only {{ values }}, and only after the host. Use ${NAME} for a host.")
        self._parsed_url = ParsedUrl.parse(self.url, "url")
        self._transport = HttpTransport(self._parsed_url, environ)
        validate_headers({name: "" if is_template(value) else value for name, value in self.headers.items()})
        self._encoding = self._select_body_encoding()
        self._template_variables = sorted(
            set(find_template_variables([self.url, self.query, self.headers, self.body]))
        )
        self._paths = _compile_paths(
            {"output": self.output, "reasoning": self.reasoning, "model": self.model}
        )
        self._usage_paths = _compile_paths(msgspec.structs.asdict(self.usage))
        scores_path, score_paths = (None, self.scores) if isinstance(self.scores, dict) else (self.scores, {})
        calls_path = self.tool_calls and self.tool_calls.removesuffix("?")
        self._data_paths = _compile_paths(
            {
                "tool_calls": calls_path,
                "retrieved": self.retrieved,
                "scores": scores_path,
                "cost_usd": self.cost_usd,
            }
        )
        self._score_paths = _compile_paths(dict(score_paths))
        self._parsing_settings: list[object] = [self.output, self.reasoning, self.model, self.usage]
        if self._data_paths or self._score_paths:
            self._parsing_settings += [self.tool_calls, self.retrieved, self.scores, self.cost_usd]
        if self.stream is not None:
            self._parsing_settings.append(self.stream)
        self._reads_json = any([self._paths, self._usage_paths, self._data_paths, self._score_paths])

    def _select_body_encoding(self) -> Literal["json", "form", "text"]:
        content_type = {name.lower(): value.lower() for name, value in self.headers.items()}.get(
            "content-type", ""
        )
        if "x-www-form-urlencoded" in content_type:
            if not isinstance(self.body, dict):
                raise ValueError("a form's body must be a mapping, so that its values can be escaped.")
            return "form"
        if not isinstance(self.body, str):
            return "json"
        if "json" in content_type and _EXPRESSION.fullmatch(self.body):
            return "json"
        if self.body.startswith(NUNJUCKS_MARKER):
            return "text"  # The translation of a promptfoo config escapes each value.
        if is_template(self.body) and ("json" in content_type or _JSON_START.match(self.body)):
            raise ValueError("write body as a mapping: a quote in a value would break JSON text.")
        return "text"

    def resolved(self) -> dict[str, Any]:
        return {"url": unquote(self._parsed_url.redacted_url)}

    def credentials(self) -> list[str]:
        secrets = self._parsed_url.get_credentials() + self._transport.get_credentials()
        for values in (self.headers, self.query, self._get_body_credentials()):
            secrets += extract_credentials(values)
        return [secret for secret in secrets if not is_template(secret)]

    def _get_body_credentials(self) -> dict[str, Any]:
        fields = self.body.items() if isinstance(self.body, dict) else ()
        return {
            name: value
            for name, value in fields
            if isinstance(value, str) and is_credential(str(name), in_body=True)
        }

    def may_read_any_var(self) -> bool:
        return self.body is None and self.method in ("POST", "PUT", "PATCH")

    def prepare(self, request: Request) -> bytes:
        template_context = _build_template_context(request)
        parsed_url, headers, body = self._render_request(request, template_context)
        if secrets := self._get_body_credentials():
            body = {name: value for name, value in body.items() if name not in secrets}
        # A case's vars affect the answer even if they are rendered into a credential, such as a user token.
        referenced_values = [template_context.get(name) for name in self._template_variables]
        if body is request:
            body = get_request_fields(request)
        return msgspec.json.encode(
            [
                self.method,
                parsed_url.redacted_url,
                remove_credentials(headers),
                body,
                referenced_values,
                self._parsing_settings,
            ]
        )

    def _render_request(
        self, request: Request, template_context: dict[str, Any]
    ) -> tuple[ParsedUrl, dict[str, str], Any]:
        parsed_url = self._parsed_url
        if is_template(self.url):
            url = _EXPRESSION.sub(
                lambda match: quote(render_template(match[0], template_context), safe=""), self.url
            )
            parsed_url = ParsedUrl.parse(url, "url")
            if {".", ".."} & set(parsed_url.path.split("/")):
                raise ValueError("a value in the URL's path cannot be '.' or '..'.")
        headers = validate_headers(
            {name: render_template(value, template_context) for name, value in self.headers.items()}
        )
        body = render_nested_templates(self.body, template_context)
        if self.body is None and self.method in ("POST", "PUT", "PATCH"):
            body = request
        return (
            parsed_url.append_query(
                _format_query_values(render_nested_templates(self.query, template_context))
            ),
            parsed_url.build_basic_auth_header() | headers,
            body,
        )

    async def send(self, request: Request, prepared: bytes) -> Response:
        parsed_url, headers, body = self._render_request(request, _build_template_context(request))
        data = None
        if self._encoding == "form":
            data = urlencode(_format_query_values(body), doseq=True).encode()
        elif self._encoding == "text":
            data = format_as_text(body).encode()
            headers.setdefault("content-type", "text/plain; charset=utf-8")
        elif body is not None:
            data = encode_request(request) if body is request else msgspec.json.encode(body)
            headers.setdefault("content-type", "application/json")
        if self.stream:
            headers.setdefault("accept", _EVENT_STREAM_TYPE)
        http_response = await self._transport.request(self.method, parsed_url.url, headers, data)
        if http_response.status >= 300:
            raise make_endpoint_error(http_response)
        has_events = http_response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM_TYPE)
        is_stream = has_events if self.stream is None else bool(self.stream)
        if not (is_stream or self._reads_json):
            return Response(http_response.text)
        try:
            return self._parse_stream(http_response) if is_stream else self._parse_json(http_response)
        except (LookupError, ValueError) as error:
            raise make_bad_response_error(http_response, f"{error}. The response was") from None

    def _parse_json(self, http_response: HttpResponse) -> Response:
        data = decode_response(http_response, UNTYPED_JSON_DECODER)
        if self._requires_tool_calls():
            self._data_paths["tool_calls"].find(data)
        ancestors, output = [data], http_response.text
        if self.output is not None:
            *ancestors, output = self._paths["output"].find_with_ancestors(data)
        return parse_response_fields(
            self._extract_fields([data]) | find_truncation(*ancestors) | {"output": output}
        )

    def _parse_stream(self, http_response: HttpResponse) -> Response:
        settings = self.stream if isinstance(self.stream, StreamSettings) else StreamSettings()
        stream = AppStream(http_response, settings, self._paths.get("output"))
        output = stream.read_output()
        fields = self._extract_fields(stream.documents) | find_truncation(*stream.objects)
        if path := self._paths.get("reasoning"):
            fields["reasoning"] = stream.join_text(stream.find_values(path)) or None
        for name in self._data_paths.keys() & {"tool_calls", "retrieved"}:
            if values := stream.find_values(self._data_paths[name]):
                fields[name] = stream.join_lists(values)
            elif name == "tool_calls" and self._requires_tool_calls():
                raise LookupError(f"no event has {self.tool_calls}")
        if output is None and not (fields.get("tool_calls") or fields.get("scores")):
            raise LookupError(f"no event has {self.output or 'text'}")
        return parse_response_fields(fields | {"output": output})

    def _requires_tool_calls(self) -> bool:
        """A mistyped path would read as no calls, and satisfy a check that forbids one."""
        return bool(self.tool_calls and not self.tool_calls.endswith("?"))

    def _extract_fields(self, documents: list[Any]) -> dict[str, Any]:
        """Return the fields of a response object, each from the last of `documents` that has it."""
        fields: dict[str, Any] = {
            name: format_as_text(value) for name, value in _extract_values(self._paths, documents).items()
        }
        counts = {
            name: count
            for name, count in _extract_values(self._usage_paths, documents).items()
            if type(count) is int
        }
        fields |= {"tool_calls": None} if self.tool_calls else {}
        if scores := _extract_values(self._score_paths, documents):
            fields["scores"] = scores
        fields |= _extract_values(self._data_paths, documents)
        return fields | {"usage": Usage(**counts) if counts else None}

    async def close(self) -> None:
        await self._transport.close()


def _build_template_context(request: Request) -> dict[str, Any]:
    """Return the template variables for `request`. A case's var overrides any built-in but `prompt`."""
    messages = [{"role": message.role, "content": message.content} for message in request.messages]
    builtin_variables: dict[str, Any] = {"messages": messages, "trial": request.trial, "seed": request.seed}
    if request.tools:
        builtin_variables["tools"] = msgspec.to_builtins(list(request.tools))
    if request.embed:
        builtin_variables["embed"] = list(request.embed)
    return builtin_variables | request.vars | {"prompt": request.prompt}


def _format_query_values(fields: dict[str, Any]) -> dict[str, str | list[str]]:
    """Convert `fields` to query or form values. A list repeats its key, and null omits it."""
    return {
        name: [format_as_text(item) for item in value] if isinstance(value, list) else format_as_text(value)
        for name, value in fields.items()
        if value is not None
    }


def _compile_paths(sources: dict[str, str | None]) -> dict[str, JsonPath]:
    return {name: JsonPath(source) for name, source in sources.items() if source is not None}


def _extract_values(paths: dict[str, JsonPath], documents: list[Any]) -> dict[str, Any]:
    """Return the last non-null value at each of `paths` in `documents`, omitting paths that are missing."""
    values = {}
    for name, path in paths.items():
        for document in reversed(documents):
            with contextlib.suppress(LookupError):
                if (value := path.find(document)) is not None:
                    values[name] = value
                    break
    return values
