"""Declare REST endpoints, dispatch requests to them, and generate their OpenAPI 3.1 document."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from errorbar.analysis.replacement import UnacceptedChangeError
from errorbar.errors import InputError
from errorbar.records.server_api import (
    API_PREFIX,
    MAX_JSON_BYTES,
    MAX_UPLOAD_BYTES,
    AccessScope,
    ErrorResponse,
    includes_scope,
)
from errorbar.server.storage.accounts import ApiPrincipal
from errorbar.server.storage.errors import ForbiddenError
from errorbar.server.web.app_state import get_app_state, get_error_status, reject_nul_characters

_JSON, _JSONL = "application/json", "application/jsonl"


class UploadBody(Struct, frozen=True):
    """A request body that has been spooled to a file."""

    file: Path
    encoding: str


class RunFileResponse(Struct, frozen=True):
    file: Path


class JsonFileResponse(Struct, frozen=True):
    file: Path


class CreatedResponse(Struct, frozen=True):
    body: Any


class RestEndpoint(Struct, frozen=True):
    """A REST endpoint. `function` takes the `AppState`, and any of `principal`, `query`, `body`, `run`."""

    method: str
    path: str
    required_scope: AccessScope | None
    function: Callable[..., Any]
    response_type: Any
    query_type: Any
    body_type: Any
    operation_id: str

    def build_route(self) -> Route:
        max_body_size = MAX_UPLOAD_BYTES if self.body_type is UploadBody else MAX_JSON_BYTES
        return Route(
            API_PREFIX + self.path, self._handle_request, methods=[self.method], max_body_size=max_body_size
        )

    async def _handle_request(self, request: Request) -> Response:
        state, arguments = get_app_state(request), dict(request.path_params)
        try:
            if self.required_scope:
                scheme, _, key = request.headers.get("Authorization", "").partition(" ")
                principal = await run_in_threadpool(state.storage.keys.authenticate_key, key.strip())
                if principal is None or scheme.lower() != "bearer":
                    message = "The API key is missing, wrong or revoked."
                    return build_error_response(
                        HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"}
                    )
                arguments["principal"] = self._authorize_principal(principal)
            reject_nul_characters(request)
            if self.query_type:
                arguments["query"] = _parse_request_data(
                    msgspec.convert, dict(request.query_params), self.query_type, strict=False
                )
            if self.body_type is UploadBody:
                return _build_response(await self._handle_upload(request, arguments))
            if self.body_type:
                arguments["body"] = _parse_request_data(
                    msgspec.json.decode, await request.body(), self.body_type
                )
            return _build_response(await run_in_threadpool(self.function, state, **arguments))
        except UnacceptedChangeError as error:
            return Response(
                msgspec.json.encode(ErrorResponse(str(error), error.change)),
                get_error_status(error),
                media_type=_JSON,
            )
        except InputError as error:
            return build_error_response(get_error_status(error), str(error))

    def _authorize_principal(self, principal: ApiPrincipal) -> ApiPrincipal:
        if self.required_scope and not includes_scope(principal.scope, self.required_scope):
            raise ForbiddenError(
                f"This endpoint requires a key with the {self.required_scope} scope, of a member or an admin."
            )
        return principal

    async def _handle_upload(self, request: Request, arguments: dict[str, Any]) -> Any:
        state = get_app_state(request)
        with state.storage.file_cache.create_temp_directory() as temp_directory:
            upload = UploadBody(
                temp_directory / "upload", request.headers.get("Content-Encoding", "identity").lower()
            )
            async with await anyio.open_file(upload.file, "wb") as file:
                async for block in request.stream():
                    await file.write(block)
            # Limit concurrent analyses, which compete with page requests for memory and the GIL.
            async with state.analysis_semaphore:
                return await run_in_threadpool(self.function, state, body=upload, **arguments)


ENDPOINTS: list[RestEndpoint] = []


def register_endpoint[F: Callable[..., Any]](
    method: str,
    path: str,
    required_scope: AccessScope | None,
    response_type: Any = None,
    *,
    query: Any = None,
    body: Any = None,
    operation_id: str | None = None,
) -> Callable[[F], F]:
    def add_endpoint(function: F) -> F:
        ENDPOINTS.append(
            RestEndpoint(
                method,
                path,
                required_scope,
                function,
                response_type,
                query,
                body,
                operation_id or function.__name__,
            )
        )
        return function

    return add_endpoint


def build_error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(ErrorResponse(message)), status, headers, _JSON)


def _parse_request_data(parse: Callable[..., Any], data: Any, data_type: Any, **settings: Any) -> Any:
    try:
        return parse(data, type=data_type, **settings)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The request is malformed: {error}.") from None


def _build_response(result: Any) -> Response:
    match result:
        case None:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        case RunFileResponse(file):
            return FileResponse(file, media_type=_JSONL, filename=file.name)
        case JsonFileResponse(file):
            return FileResponse(file, media_type=_JSON)
        case CreatedResponse(body):
            return Response(msgspec.json.encode(body), HTTPStatus.CREATED, media_type=_JSON)
    return Response(msgspec.json.encode(result), media_type=_JSON)


_ERROR_DESCRIPTIONS = {
    "401": "The key is missing, wrong or revoked.",
    "403": "The key lacks the required scope.",
    "404": "There is no such run or baseline.",
    "409": "The server has another run with this id.",
    "413": "The request is too large.",
    "422": "The request is malformed, or the run is not valid for it.",
    "503": "The server cannot use its database or its disk.",
}
_RUN_FILE_CONTENT = {"application/jsonl": {"schema": {"type": "string"}}}
_FILE_CONTENTS = {
    UploadBody: _RUN_FILE_CONTENT,
    RunFileResponse: _RUN_FILE_CONTENT,
    JsonFileResponse: {"application/json": {"schema": {"type": "object"}}},
}


def build_openapi_document(endpoints: Sequence[RestEndpoint]) -> dict[str, Any]:
    used_types = [
        ErrorResponse,
        *(
            data_type
            for declaration in endpoints
            for data_type in (declaration.response_type, declaration.body_type)
        ),
    ]
    schema_types = [
        data_type
        for data_type in dict.fromkeys(used_types)
        if data_type is not None and data_type not in _FILE_CONTENTS
    ]
    schemas, components = msgspec.json.schema_components(
        schema_types, ref_template="#/components/schemas/{name}"
    )
    contents = _FILE_CONTENTS | {
        data_type: {"application/json": {"schema": schema}}
        for data_type, schema in zip(schema_types, schemas, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for declaration in endpoints:
        paths.setdefault(API_PREFIX + declaration.path, {})[declaration.method.lower()] = _build_operation(
            declaration, contents
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "errorbar team server", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                code: {"description": description, "content": contents[ErrorResponse]}
                for code, description in _ERROR_DESCRIPTIONS.items()
            },
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(endpoint: RestEndpoint, contents: dict[Any, Any]) -> dict[str, Any]:
    success_response = {"description": "Done."} | (
        {"content": contents[endpoint.response_type]} if endpoint.response_type else {}
    )
    has_run_parameter = "{run}" in endpoint.path
    can_return = {
        "401": endpoint.required_scope,
        "403": endpoint.required_scope in ("write", "trusted"),
        "404": has_run_parameter or endpoint.query_type,
        "409": endpoint.body_type is UploadBody,
        "413": endpoint.body_type,
        "422": True,
        "503": True,
    }
    responses = dict.fromkeys(
        ["200", "201"] if endpoint.body_type is UploadBody else ["200" if endpoint.response_type else "204"],
        success_response,
    )
    path = (
        [{"name": "run", "in": "path", "required": True, "schema": {"type": "string"}}]
        if has_run_parameter
        else []
    )
    operation = {
        "operationId": endpoint.operation_id,
        "summary": endpoint.function.__doc__,
        "security": [{"key": [endpoint.required_scope]}] if endpoint.required_scope else [],
        "parameters": path + _build_query_parameters(endpoint.query_type),
        "responses": responses
        | {code: {"$ref": f"#/components/responses/{code}"} for code in can_return if can_return[code]},
    }
    return operation | (
        {"requestBody": {"required": True, "content": contents[endpoint.body_type]}}
        if endpoint.body_type
        else {}
    )


def _build_query_parameters(query_type: Any) -> list[dict[str, Any]]:
    if query_type is None:
        return []
    schema = msgspec.json.schema_components([query_type])[1][query_type.__name__]
    return [
        # An optional parameter is omitted rather than null, so the null branch of its schema is dropped.
        {
            "name": name,
            "in": "query",
            "required": name in schema["required"],
            "schema": field_schema.get("anyOf", [field_schema])[0],
        }
        | ({"description": field_schema["description"]} if "description" in field_schema else {})
        for name, field_schema in schema["properties"].items()
    ]
