"""A user's function that takes several positional arguments, as those written for promptfoo do."""

import asyncio
import copy
import inspect
from pathlib import Path
from typing import Any

from errorbar.user_code.function import UserFunction


class VariadicFunction(UserFunction):
    """A user function that is called with a list of positional arguments."""

    def __init__(self, reference: str, suite_directory: Path) -> None:
        self.target = self._import_function(reference, suite_directory)

    def call(self, arguments: list[Any]) -> Any:
        """Call the function with a copy of `arguments`, blocking until it returns even if it is async."""
        result = self.target(*copy.deepcopy(arguments))
        return asyncio.run(result) if inspect.iscoroutine(result) else result
