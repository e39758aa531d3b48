"""Resolve a suite's function reference to a function in a file or a callable passed in from Python."""

import asyncio
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from errorbar.errors import format_suggestion
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.user_code.definitions import extract_definition
from errorbar.user_code.execution import (
    UserFunctionError,
    await_on_caller_loop,
    run_in_thread,
)
from errorbar.user_code.module_loading import load_module
lazy from errorbar.user_code.closure_fingerprint import digest_callable


class UserFunction:
    """A user's sync or async function of one argument.

    Its reference is `file.py:name`, `package.module:name`, or a key in `CALLABLE_REGISTRY`.
    """

    def __init__(self, reference: str, base_directory: Path) -> None:
        """Import the function that `reference` names. Raise `ValueError` with the reason if that fails."""
        self._definition_locations: list[tuple[str | None, str]] = []
        self.target: Callable[[Any], Any]
        if (function := get_registered_callable(reference)) is not None:
            self.source_digest = reference.rpartition("@")[2]
            self.target = functools.partial(call_registered_callable, reference)
        else:
            self.target = function = self._import_function(reference, base_directory)
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ValueError(f"{reference} must take exactly one argument.") from None
        except ValueError:
            pass  # Some compiled functions have no signature to check.
        self._is_async = inspect.iscoroutinefunction(function)

    def _import_function(self, reference: str, base_directory: Path) -> Callable[..., Any]:
        module_reference, _, name = reference.removeprefix("file://").rpartition(":")
        if not module_reference or not name:
            raise ValueError(f"{reference!r} does not name a function. Write it as 'file.py:function'.")
        module, self.source_digest = load_module(module_reference, base_directory)
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            function_names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise ValueError(
                f"{module_reference} has no function {name!r}. {format_suggestion(name, function_names)}"
            )
        self._definition_locations = [(getattr(module, "__file__", None), name)]
        # A name that was imported from another file, or created there, has its code in that file.
        if inspect.isfunction(unwrapped := inspect.unwrap(function)):
            file = getattr(sys.modules.get(unwrapped.__module__), "__file__", None)
            self._definition_locations.append((file, unwrapped.__qualname__.partition(".")[0]))
        return function

    def compute_code_digest(self) -> str:
        """Digest the function and its dependencies in its file, ignoring the rest of the file."""
        if not self._definition_locations:
            return self.source_digest
        return compute_digest(
            encode_canonical_json(
                [extract_definition(_read_source(file), name) for file, name in self._definition_locations]
            )
        )

    async def __call__(self, argument: object) -> Any:
        """Return the function's result for `argument`. Raise `UserFunctionError` if it raises."""
        try:
            result = self.target(argument) if self._is_async else await run_in_thread(self.target, argument)
            return await await_on_caller_loop(result) if inspect.isawaitable(result) else result
        except UserFunctionError, KeyboardInterrupt, GeneratorExit:
            # Ctrl-C is raised in whichever code is running, and is not an error of that code.
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise UserFunctionError.from_exception(error) from error


def _read_source(file: str | None) -> bytes:
    return Path(file).read_bytes() if file and file.endswith(".py") else b""


class CallableRegistry:
    """Callables passed in from Python, keyed by the references that represent them in a suite."""

    def __init__(self) -> None:
        self.by_reference: dict[str, Callable[..., Any]] = {}
        self._references: dict[int, str] = {}

    def register(self, function: Callable[..., Any]) -> str:
        """Register `function` and return its reference: its name and a digest of its code and settings."""
        if id(function) not in self._references:
            stem = reference = f"{get_callable_name(function)}@{digest_callable(function)[:12]}"
            # Two closures can differ only in a value that the digest excludes, such as a client.
            suffix = 1
            while reference in self.by_reference:
                reference = f"{stem}-{(suffix := suffix + 1)}"
            self.by_reference[reference], self._references[id(function)] = function, reference
        return self._references[id(function)]


CALLABLE_REGISTRY: contextvars.ContextVar[CallableRegistry | None] = contextvars.ContextVar(
    "callables", default=None
)


def get_callable_name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def get_registered_callable(reference: str) -> Callable[..., Any] | None:
    registry = CALLABLE_REGISTRY.get()
    return registry.by_reference.get(reference) if registry else None


def call_registered_callable(reference: str, *arguments: Any, **keywords: Any) -> Any:
    # Looked up at each call, because a `UserFunction` may be reused by a later run with another closure.
    function = get_registered_callable(reference)
    assert function is not None
    return function(*arguments, **keywords)
