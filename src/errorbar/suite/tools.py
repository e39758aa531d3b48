"""Define the tools that a suite's models can call, and execute their calls."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec import UNSET

from errorbar.errors import format_suggestion
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.yaml_files import convert_scalars_to_text
from errorbar.records.exchange import Tool, ToolCall
from errorbar.suite.spec import ToolSpec
from errorbar.templates import find_template_variables, format_as_text, render_nested_templates
from errorbar.user_code import UserFunction

_NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolRegistry:
    """A suite's tool definitions, each with its result template or function."""

    def __init__(
        self, specs: Sequence[ToolSpec], max_rounds: int, suite_directory: Path, location: SourceLocation
    ) -> None:
        self.max_rounds = max_rounds
        self._tools: dict[str, Tool] = {}
        self._results: dict[str, Any] = {}
        for index, spec in enumerate(specs):
            tool_location = location.get_child(index)
            if spec.name in self._tools:
                raise tool_location.make_error(f"two tools are named {spec.name!r}.")
            if spec.function is not None and spec.result is not UNSET:
                raise tool_location.make_error("a tool takes a 'result' or a 'function', not both.")
            self._tools[spec.name] = Tool(
                name=spec.name, description=spec.description, parameters=spec.parameters or _NO_PARAMETERS
            )
            if spec.result is not UNSET:
                self._results[spec.name] = convert_scalars_to_text(spec.result)
            elif spec.function is not None:
                try:
                    self._results[spec.name] = UserFunction(spec.function, suite_directory)
                except ValueError as error:
                    raise tool_location.get_child("function").make_error(str(error)) from None
        self.tools = tuple(self._tools.values())

    @property
    def config(self) -> dict[str, Any]:
        """The tool definitions and results, which are part of a variant's configuration."""
        definitions = {}
        for name, tool in self._tools.items():
            result = self._results.get(name)
            result = {"code": result.compute_code_digest()} if isinstance(result, UserFunction) else result
            definitions[name] = {
                "description": tool.description,
                "parameters": tool.parameters,
                "result": result,
            }
        return {"tools": definitions, "max_tool_rounds": self.max_rounds} if definitions else {}

    def get_functions(self) -> dict[str, UserFunction]:
        """Return the function of each tool that has one, by tool name."""
        return {name: result for name, result in self._results.items() if isinstance(result, UserFunction)}

    def validate_case(
        self, case_results: Mapping[str, Any], variables: Mapping[str, Any], expected_tools: Iterable[str]
    ) -> None:
        """Raise `ValueError` if a case names an unknown tool, or a result uses an undefined variable."""
        for name in [*case_results, *(expected_tools if self._tools else ())]:
            if name not in self._tools:
                raise ValueError(
                    f"there is no tool {name!r} under 'tools'. {format_suggestion(name, self._tools)}"
                )
        for name in set(find_template_variables(self._results | dict(case_results))) - {
            "arguments",
            *variables,
        }:
            raise ValueError(
                f"a tool's result has the undefined variable {name!r}. {format_suggestion(name, variables)}"
            )

    def can_answer(self, calls: Sequence[ToolCall], case_results: Mapping[str, Any]) -> bool:
        """Return whether all `calls` get a result. A call to a tool with no result ends the turn."""
        tools_with_results = self._results.keys() | case_results.keys()
        return bool(tools_with_results) and all(
            call.name in tools_with_results or call.name not in self._tools for call in calls
        )

    def runs_function(self, call: ToolCall, case_results: Mapping[str, Any]) -> bool:
        """Return whether the result of `call` comes from the user's code instead of a template."""
        return call.name not in case_results and isinstance(self._results.get(call.name), UserFunction)

    async def execute_call(
        self, call: ToolCall, case_results: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> str:
        """Return the result of `call`, or an error message for the model if the call is invalid.

        An exception in the tool's function is raised to the caller.
        """
        if call.name not in self._tools:
            return f"error: there is no tool called {call.name}"
        if not isinstance(call.arguments, dict):
            return "error: the arguments are not a JSON object"
        if missing := [
            name
            for name in self._tools[call.name].parameters.get("required", ())
            if name not in call.arguments
        ]:
            return f"error: missing arguments: {', '.join(missing)}"
        result = case_results[call.name] if call.name in case_results else self._results[call.name]
        if isinstance(result, UserFunction):
            # Copy the arguments, because checks must see the call unmodified.
            return format_as_text(await result(deepcopy(call.arguments)))
        try:
            return format_as_text(render_nested_templates(result, {**variables, "arguments": call.arguments}))
        except ValueError:
            return "error: the arguments do not fit this tool"
