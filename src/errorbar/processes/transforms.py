"""Run promptfoo's `transform`: JavaScript, or a Python file, that maps an output to another value."""

import asyncio
from pathlib import Path
from typing import Any

from errorbar.processes.javascript import JavaScriptFunction
from errorbar.processes.node_pool import JavaScriptError
from errorbar.user_code import UserFunctionError, run_in_thread
from errorbar.user_code.variadic import VariadicFunction

_TIMEOUT_S = 60


class OutputTransform:
    """A function of `output` and `context`. Creating one raises `ValueError` if it does not load."""

    def __init__(self, source: str, suite_directory: Path) -> None:
        self.source = source
        self._function: JavaScriptFunction | VariadicFunction
        file, _, name = source.removeprefix("file://").partition(":")
        if source.startswith("file://") and file.endswith(".py"):
            self._function = VariadicFunction(f"{file}:{name or 'get_transform'}", suite_directory)
            self.identity = [source, self._function.compute_code_digest()]
        else:
            self._function = JavaScriptFunction(source, suite_directory)
            self.identity = [source, self._function.file_digest or ""]

    async def apply(self, output: Any, context: dict[str, Any]) -> Any:
        """Return the transformed value. Raise `ValueError` if the code fails or returns nothing."""
        try:
            if isinstance(self._function, JavaScriptFunction):
                result = (await self._function.call_async([output, context], _TIMEOUT_S)).result
            else:
                result = await asyncio.wait_for(
                    run_in_thread(self._function.call, [output, context]), _TIMEOUT_S
                )
        except (JavaScriptError, UserFunctionError, TimeoutError) as error:
            raise ValueError(
                f"the transform {self.source[:60]!r} failed: {str(error) or 'timeout'}"
            ) from None
        if result is None:
            raise ValueError(f"the transform {self.source[:60]!r} returned no value")
        return result
