"""Load and call a user's JavaScript or TypeScript function, written inline or as `file://app.js:name`."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from errorbar.processes.node_pool import JavaScriptError, NodeCall, NodeSettings
from errorbar.records.digest import compute_source_digest
from errorbar.truncation import truncate_text
from errorbar.user_code import run_in_thread

CallingConvention = Literal["function", "data", "check", "parser", "provider"]
"""A key of `CALLING_CONVENTIONS` in `node_runner.cjs`."""

_FILE_REFERENCE = re.compile(r"file://(.+?)(?::([\w$]+))?")
_LOAD_TIMEOUT_S = 60


class JavaScriptResult(Struct, rename="camel"):
    result: Any = None
    display_value: str = ""
    error: str | None = None


class JavaScriptFunction:
    """A function that runs in the Node.js pool. Creating one raises `ValueError` if it does not load."""

    def __init__(
        self,
        source: str,
        suite_directory: Path,
        kind: CallingConvention = "function",
        parameters: Sequence[str] = ("output", "context"),
    ) -> None:
        if (node := shutil.which("node")) is None:
            raise ValueError("JavaScript needs `node` on the PATH. Install Node.js 26 or later.")
        self._settings = _intern_settings(
            NodeSettings(node, suite_directory.absolute(), tuple(os.environ.items()))
        )
        self._request: dict[str, Any] = {"kind": kind, "code": source, "parameters": parameters}
        self.file_digest: str | None = None
        if file_match := _FILE_REFERENCE.fullmatch(source.strip()):
            path = self._settings.working_directory / file_match[1]
            try:
                self.file_digest = compute_source_digest(path.read_bytes())
            except OSError as error:
                raise ValueError(f"cannot read {file_match[1]}: {error.strerror}.") from None
            self._request = {"kind": kind, "file": str(path), "name": file_match[2]}
        if error_message := _find_load_error(
            self._settings, msgspec.json.encode(self._request), self.file_digest
        ):
            raise ValueError(f"cannot load {truncate_text(source.strip(), 80)!r}: {error_message}.")

    def call(self, arguments: list[Any], timeout_s: float = _LOAD_TIMEOUT_S) -> Any:
        """Block until the function returns, and return its value. Raise `JavaScriptError` on failure."""
        return _get_result(_run_call(self._create_call(arguments, timeout_s))).result

    async def call_async(self, arguments: list[Any], timeout_s: float | None = None) -> JavaScriptResult:
        """Return the function's result, or raise `JavaScriptError`. Cancellation kills the process."""
        call = self._create_call(arguments, timeout_s)
        try:
            return _get_result(await run_in_thread(_run_call, call))
        except asyncio.CancelledError:
            call.cancel()
            raise

    def _create_call(self, arguments: list[Any], timeout_s: float | None) -> NodeCall:
        return NodeCall(self._settings, msgspec.json.encode(self._request | {"args": arguments}), timeout_s)


def _run_call(call: NodeCall) -> JavaScriptResult:
    try:
        return msgspec.json.decode(call.run(), type=JavaScriptResult)
    except (JavaScriptError, msgspec.DecodeError) as error:
        return JavaScriptResult(error=str(error))


def _get_result(response: JavaScriptResult) -> JavaScriptResult:
    if response.error is not None:
        raise JavaScriptError(truncate_text(response.error, 2000))
    return response


@lru_cache(maxsize=256)
def _find_load_error(settings: NodeSettings, request: bytes, digest: str | None) -> str | None:
    """Return the error from loading the code. `digest` invalidates the cache after an edit."""
    return _run_call(NodeCall(settings, request, _LOAD_TIMEOUT_S)).error


@lru_cache(maxsize=16)
def _intern_settings(settings: NodeSettings) -> NodeSettings:
    """Return one object for equal `settings`, so that thousands of checks share a copy of the environment."""
    return settings
