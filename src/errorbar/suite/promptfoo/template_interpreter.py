"""Compute the output of Nunjucks 3.2.4 for a template, which its translation must reproduce."""

from collections.abc import Mapping
from typing import Any

from errorbar.suite.promptfoo import javascript_values as javascript
from errorbar.suite.promptfoo.javascript_values import UNDEFINED, SafeString, UnsupportedTemplateError
from errorbar.suite.promptfoo.template_parser import SyntaxNode, parse_template

_MAX_ITERATIONS = 1_000_000
_GLOBALS = ("env", "_conversation", "range", "cycler", "joiner")


class NunjucksInterpreter:
    """Evaluates a parsed Nunjucks template with JavaScript semantics."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.hints: dict[str, None] = {}
        """A hint for each evaluated construct that MiniJinja is known to treat differently."""
        self.undefined_names: set[str] = set()
        """The variables that were inserted into the output while undefined."""
        self._context = dict(variables)
        self._frames: list[dict[str, Any]] = [{}]
        self._top_frame = self._frames[0]
        self._macros: dict[str, tuple[dict[str, SyntaxNode | None], list[SyntaxNode]]] = {}
        self._iteration_count = 0

    def render_template(self, source: str) -> str:
        try:
            return self._render_block(parse_template(source))
        except RecursionError, OverflowError:
            raise UnsupportedTemplateError(
                "the template nests too deeply, or a number is too large."
            ) from None

    def _render_block(self, body: list[SyntaxNode]) -> str:
        parts = list(map(self._render_statement, body))
        javascript.check_length(sum(map(len, parts)))
        return "".join(parts)

    def _render_statement(self, statement: SyntaxNode) -> str:
        match statement:
            case "text", str(text):
                return text
            case "output", expression, tag:
                value = self._evaluate(expression)
                if value is UNDEFINED:
                    self.undefined_names.add(tag.strip("{}- \n")[:60])
                if isinstance(value, list):
                    self.hints[f"{tag:.60} contains a list or mapping. Use '| dump' or '| join(\",\")'."] = (
                        None
                    )
                return "" if javascript.is_nullish(value) else javascript.convert_to_text(value)
            case "if", condition, body, alternative:
                return self._render_block(body if self._is_truthy(self._evaluate(condition)) else alternative)
            case "for", names, iterable, body, alternative:
                return self._render_loop(names, self._evaluate(iterable), body, alternative)
            case "set", name, expression:
                self._assign_variable(name, self._evaluate(expression))
            case "macro", name, parameters, body:
                if name in self._macros or name in self._context:
                    raise UnsupportedTemplateError(f"the macro name {name!r} is already in use.")
                self._macros[name] = parameters, body
        return ""

    def _render_loop(
        self, names: list[str], iterable: Any, body: list[SyntaxNode], alternative: list[SyntaxNode]
    ) -> str:
        is_skipped = not javascript.is_truthy(iterable) and not alternative
        items = [] if is_skipped else javascript.get_items(iterable)
        self._count_iterations(len(items))
        # All iterations share one frame, so a variable that one of them sets is visible in the next.
        self._frames.append(frame := dict.fromkeys(names, UNDEFINED))
        parts, character_count = [], 0
        for index, item in enumerate(items):
            if len(names) > 1 and not (isinstance(item, list) and len(item) == len(names)):
                raise javascript.make_type_error(f"unpacking into {len(names)} variables", item)
            frame.update(zip(names, item if len(names) > 1 else [item], strict=True))
            remaining = len(items) - index
            frame.setdefault("loop", {}).update(
                index=index + 1,
                index0=index,
                revindex=remaining,
                revindex0=remaining - 1,
                first=index == 0,
                last=remaining == 1,
                length=len(items),
            )
            parts.append(self._render_block(body))
            javascript.check_length(character_count := character_count + len(parts[-1]))
        text = "".join(parts) if items else self._render_block(alternative)
        self._frames.pop()
        return text

    def _count_iterations(self, count: int) -> None:
        self._iteration_count += count
        if self._iteration_count > _MAX_ITERATIONS:
            raise UnsupportedTemplateError(f"the template takes more than {_MAX_ITERATIONS:,} iterations.")

    def _assign_variable(self, name: str, value: Any) -> None:
        if name in self._macros:
            raise UnsupportedTemplateError(f"assigning to the macro {name!r} is not supported.")
        frame = next((frame for frame in reversed(self._frames) if name in frame), self._frames[-1])
        frame[name] = value
        if value is UNDEFINED:
            del frame[name]
        if self._frames[-1] is self._top_frame:
            self._context[name] = value
        else:
            self.hints[f"In promptfoo, 'set {name}' in a loop persists after the iteration."] = None

    def _get_variable(self, name: str) -> Any:
        for frame in reversed(self._frames):
            if name in frame:
                return frame[name]
        if name in self._macros or (name in _GLOBALS and name not in self._context):
            raise UnsupportedTemplateError(f"this use of {name!r} in a template is not supported.")
        return javascript.get_member(self._context, name)

    def _is_truthy(self, value: Any) -> bool:
        if value in ([], {}):
            self.hints["An empty list or mapping is true in promptfoo. Test its '| length'."] = None
        return javascript.is_truthy(value)

    def _evaluate(self, expression: SyntaxNode) -> Any:
        evaluate = self._evaluate
        match expression:
            case "literal", value:
                return value
            case "variable", name:
                return self._get_variable(name)
            case "group", inner:
                return evaluate(inner)
            case "list", items:
                return list(map(evaluate, items))
            case "mapping", pairs:
                return {key: evaluate(item) for key, item in pairs}
            case "capture", body:
                return self._render_block(body)
            case "member", target, key:
                return javascript.get_member(evaluate(target), evaluate(key))
            case "conditional", condition, value, alternative:
                return evaluate(value if self._is_truthy(evaluate(condition)) else alternative)
            case "logical", symbol, left, right:
                value = evaluate(left)
                return value if self._is_truthy(value) == (symbol == "or") else evaluate(right)
            case "not", operand:
                return not self._is_truthy(evaluate(operand))
            case "negate", operand:
                return -javascript.convert_to_number(evaluate(operand))
            case "in", item, container:
                return javascript.contains_item(evaluate(container), evaluate(item))
            case "binary", symbol, left, right:
                operands = evaluate(left), evaluate(right)
                if symbol in ("==", "!=") and set(map(javascript.get_type_name, operands)) == {
                    "text",
                    "a number",
                }:
                    self.hints["Text is compared with a number, and only promptfoo converts it."] = None
                return javascript.apply_operator(symbol, *operands)
            case "filter" | "test" as kind, name, arguments:
                function = (javascript.FILTERS if kind == "filter" else javascript.TESTS)[name]
                try:
                    return function(*map(evaluate, arguments))
                except TypeError:
                    raise UnsupportedTemplateError(
                        f"the template {kind} {name!r} is not supported with {len(arguments) - 1} arguments."
                    ) from None
        _, name, arguments = expression
        positional = [evaluate(argument) for keyword, argument in arguments if keyword is None]
        keywords = {keyword: evaluate(argument) for keyword, argument in arguments if keyword}
        return self._call_function(name, positional, keywords)

    def _call_function(self, name: str, positional: list[Any], keywords: dict[str, Any]) -> Any:
        is_shadowed = any(name in frame for frame in (self._context, *self._frames))
        if name in self._macros and not is_shadowed:
            return self._call_macro(name, positional, keywords)
        are_integers = all(type(value) in (int, float) and value.is_integer() for value in positional)
        is_range = name == "range" and 1 <= len(positional) <= 3 and are_integers and positional[2:] != [0]
        if not is_range or is_shadowed or keywords:
            raise UnsupportedTemplateError(f"this call of {name!r} in a template is not supported.")
        numbers = range(*map(int, positional))
        self._count_iterations(len(numbers))
        return list(numbers)

    def _call_macro(self, name: str, positional: list[Any], keywords: dict[str, Any]) -> SafeString:
        parameters, body = self._macros[name]
        # Nunjucks binds the parameters without a default first, whatever their order.
        names = sorted(parameters, key=lambda parameter: parameters[parameter] is not None)
        arguments = dict(zip(names, positional, strict=False)) | keywords
        required = {parameter for parameter in names if parameters[parameter] is None}
        is_bound = required <= arguments.keys() <= set(names) and len(arguments) == len(positional) + len(
            keywords
        )
        if not is_bound or UNDEFINED in arguments.values():
            raise UnsupportedTemplateError(
                f"the arguments of the macro {name!r} do not match its parameters."
            )
        self._count_iterations(1)
        caller_frames, self._frames = self._frames, [{}]
        for parameter in names:
            default = None if parameter in arguments else parameters[parameter]
            self._frames[0][parameter] = self._evaluate(default) if default else arguments[parameter]
        text = self._render_block(body)
        self._frames = caller_frames
        return SafeString(text)
