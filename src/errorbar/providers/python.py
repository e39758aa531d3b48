"""The provider that calls a Python function in this process."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from errorbar.provider_errors import ProviderError
from errorbar.providers.base import Provider
from errorbar.providers.capture.recorder import get_current_recorder
from errorbar.providers.response_parsing import (
    convert_to_json_data,
    encode_request,
    get_response_fields,
    parse_response_fields,
    serialize_output,
)
from errorbar.providers.sdk_responses import read_sdk_response
from errorbar.providers.sdk_results import reject_framework_state, unwrap_sdk_result
from errorbar.records.exchange import Request, Response
from errorbar.records.var_reads import copy_tracked
from errorbar.user_code import UserFunction, UserFunctionError


class PythonProvider(Provider, kw_only=True):
    """A sync or async function that takes the request and returns the answer."""

    shorthand: ClassVar[str] = "function"

    function: Annotated[str, Meta(description="file.py:name, or package.module:name.")]

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        self._function = UserFunction(self.function, suite_directory)
        self._package = str(getattr(self._function.target, "__module__", "")).partition(".")[0]

    def resolved(self) -> dict[str, Any]:
        return {"source": self._function.source_digest}

    def get_judge_identity(self) -> dict[str, Any]:
        # The judge may share its file with the system under test, whose edits must still be compared.
        return {"source": self._function.compute_code_digest()}

    def may_read_any_var(self) -> bool:
        return False  # Its reads are tracked.

    def prepare(self, request: Request) -> bytes:
        return f"{self.function}\n".encode() + encode_request(request)

    async def send(self, request: Request, prepared: bytes) -> Response:
        # Copy the fields that other trials and the checks share, because the function may mutate them.
        request_copy = msgspec.structs.replace(
            request, vars=copy_tracked(request.vars), reply_schema=copy.deepcopy(request.reply_schema)
        )
        if request.tools or any(message.tool_calls for message in request.messages):
            request_copy = msgspec.structs.replace(copy.deepcopy(request), vars=request_copy.vars)
        try:
            result = await self._function(request_copy)
        except UserFunctionError as crash:
            raise ProviderError("crash", str(crash), traceback=crash.traceback) from crash
        if result is None:
            raise ProviderError("crash", f"{self.function} returned None. Is a `return` missing?")
        try:
            return _convert_result(_convert_vectors(result) if request.embed else result, self._package)
        except ValueError as error:
            raise ProviderError("crash", f"{self.function} returned no usable answer: {error}") from None


def _convert_vectors(result: object) -> object:
    """Convert the arrays that embedding libraries return to lists. A `Response` is returned unchanged."""
    return result if isinstance(result, Response) else convert_to_json_data(result)


def _expand_sdk_response(result: object) -> object:
    """Replace an SDK's response, returned alone or as `output`, with its fields."""
    own_fields: dict[Any, Any] = {}
    if (sdk_fields := read_sdk_response(result)) is None and isinstance(result, dict):
        sdk_fields = read_sdk_response(result.get("output"))
        own_fields = {name: value for name, value in result.items() if name != "output"}
    if sdk_fields is None:
        return result
    is_captured = (recorder := get_current_recorder()) is not None and recorder.has_calls
    # An SDK's object covers one call or a whole history, whereas the captured calls are this trial's.
    omitted: tuple[str, ...] = ("tool_calls", "usage", "cost_usd") if is_captured else ()
    if "trajectory" in own_fields:
        omitted += ("tool_calls",)
    return {name: value for name, value in sdk_fields.items() if name not in omitted} | own_fields


def _convert_result(result: object, user_package: str) -> Response:
    if isinstance(result, Response):
        # A Struct does not validate its fields on construction, so convert it to a dict and validate that.
        fields = msgspec.structs.asdict(result)
        del fields["turn"], fields["has_captured_tool_calls"]
        if result.tool_calls is None:
            del fields["tool_calls"]
        result = fields | {"scores": result.scores or None}
    result = unwrap_sdk_result(_expand_sdk_response(result), user_package)
    if (response_fields := get_response_fields(result)) is None:
        response = Response(serialize_output(result, user_package))
        reject_framework_state(result)
        return response
    response = parse_response_fields(response_fields, user_package)
    reject_framework_state(response_fields.get("output"))
    return response
