"""Parse the supported subset of Nunjucks 3.2.4. Any other syntax raises `UnsupportedTemplateError`."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from errorbar.suite.promptfoo.javascript_values import FILTERS, TESTS, WHITESPACE, UnsupportedTemplateError

SyntaxNode = tuple[Any, ...]
"""A node of the syntax tree: its kind, then its operands."""

DUMP_TAG = re.compile(r"\{\{\s*([\w.]+)\s*\|\s*dump(?:\s*\|\s*safe)?\s*\}\}")
"""The only form of `dump` that has a translation."""

ESCAPED_FIELD_TAG = "{{ field | json_escape }}"
"""Inserts `field` into a JSON string. Only the translator writes it."""

_DELIMITER = re.compile(r"\{[{%#]-?|#\}")
_TOKEN = re.compile(
    r"""[ \n\t\r]*(?:(?P<end>-?[%}]\})|(?P<token>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
    r"""|(?!r/)(?:[0-9]{1,15}(?:\.[0-9]+)?|[^\W\d]\w*)(?![\w"'])|[=!<>]=|[-+*/%~|.,:=<>()\[\]{}]))""",
    re.DOTALL,
)
_RAW_DELIMITER = re.compile(r"\{%\s*(end)?raw\s*%\}")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_COMPARISONS = ("==", "!=", "<", ">", "<=", ">=")


@lru_cache(maxsize=1024)
def parse_template(source: str) -> list[SyntaxNode]:
    try:
        return _NunjucksParser(source).parse_block()[0]
    except RecursionError:
        raise UnsupportedTemplateError("the template is nested too deeply.") from None


class _NunjucksParser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._offset = 0
        self._tag = ""
        self._tokens: list[str] = []
        """The current tag's unread tokens, in reverse order."""
        self._strips_next_text = False
        self._bound_names: list[str] = []
        """The variables of the enclosing loops and macro."""

    def parse_block(self, *end_keywords: str) -> tuple[list[SyntaxNode], str]:
        """Parse up to the first tag in `end_keywords`. Return the statements and that tag's keyword."""
        body: list[SyntaxNode] = []
        while True:
            if self._tokens:
                raise self._make_error()
            delimiter = _DELIMITER.search(self._source, self._offset)
            text = self._source[self._offset : delimiter.start() if delimiter else None]
            if self._strips_next_text:
                text = text.lstrip(WHITESPACE)
            if delimiter and delimiter[0].endswith("-"):
                text = text.rstrip(WHITESPACE)
            body.append(("text", text))
            if not delimiter:
                if end_keywords:
                    raise UnsupportedTemplateError(f"the template has no {{% {end_keywords[-1]} %}}.")
                return body, ""
            self._read_tag(delimiter)
            if self._tag.startswith("{{"):
                body.append(("output", self._parse_expression(), self._tag))
            elif self._tag.startswith("{%"):
                if (keyword := self._take_name()) in end_keywords:
                    return body, keyword
                body.append(self._parse_statement(keyword))

    def _read_tag(self, delimiter: re.Match[str]) -> None:
        start, self._offset = delimiter.span()
        tokens = []
        if "#" in delimiter[0]:
            self._offset = self._source.find("#}", start + 2) + 2
            is_closed = delimiter[0] != "#}" and self._offset > start + 2
        else:
            while (match := _TOKEN.match(self._source, self._offset)) and match["token"]:
                tokens.append(match["token"])
                self._offset = match.end()
            is_closed = bool(match and match["end"].endswith("%}") == ("%" in delimiter[0]))
            self._offset = match.end() if match else self._offset
        if not is_closed:
            raise UnsupportedTemplateError(
                f"the template syntax at {self._source[start : start + 40]!r} is invalid or not supported. "
                "To keep braces as text, wrap them in {% raw %}...{% endraw %}."
            )
        self._tag, self._tokens = self._source[start : self._offset], tokens[::-1]
        self._strips_next_text = self._tag[-3] == "-"

    def _parse_statement(self, keyword: str) -> SyntaxNode:
        match keyword:
            case "if":
                return self._parse_if()
            case "for":
                names = [self._take_name()]
                while self._accept_token(","):
                    names.append(self._take_name())
                self._expect_token("in")
                iterable = self._parse_expression()
                body, end = self._parse_scope(names, "else", "endfor")
                return (
                    "for",
                    names,
                    iterable,
                    body,
                    self._parse_scope(names, "endfor")[0] if end == "else" else [],
                )
            case "set":
                if (name := self._take_name()) in ("loop", *self._bound_names):
                    raise self._make_error(f"assigning to {name!r}")
                if self._accept_token("="):
                    return "set", name, self._parse_expression()
                self._strips_next_text = False  # Nunjucks ignores `-%}` on this tag.
                return "set", name, ("capture", self.parse_block("endset")[0])
            case "filter":
                name, arguments = self._parse_filter()
                return (
                    "output",
                    ("filter", name, [("capture", self.parse_block("endfilter")[0]), *arguments]),
                    "",
                )
            case "macro" if not self._bound_names:
                name = self._take_name()
                self._expect_token("(")
                parameters = dict(self._parse_items(")", self._parse_parameter))
                return "macro", name, parameters, self._parse_scope(["loop", *parameters], "endmacro")[0]
            case "raw" if not self._strips_next_text:
                end_tag = _RAW_DELIMITER.search(self._source, self._offset)
                if end_tag and end_tag[1]:
                    text, self._offset = self._source[self._offset : end_tag.start()], end_tag.end()
                    return "text", text
        raise self._make_error()

    def _parse_if(self) -> SyntaxNode:
        condition = self._parse_expression()
        body, end = self.parse_block("elif", "else", "endif")
        if end == "elif":
            return "if", condition, body, [self._parse_if()]
        return "if", condition, body, self.parse_block("endif")[0] if end == "else" else []

    def _parse_scope(self, names: list[str], *end_keywords: str) -> tuple[list[SyntaxNode], str]:
        if len(set(names)) < len(names):
            raise self._make_error()
        self._bound_names += names
        block = self.parse_block(*end_keywords)
        del self._bound_names[-len(names) :]
        return block

    def _parse_parameter(self) -> tuple[str, SyntaxNode | None]:
        return self._take_name(), self._parse_expression() if self._accept_token("=") else None

    def _parse_expression(self) -> SyntaxNode:
        value = self._parse_or()
        if not self._accept_token("if"):
            return value
        return (
            "conditional",
            self._parse_or(),
            value,
            self._parse_or() if self._accept_token("else") else ("literal", ""),
        )

    def _parse_or(self) -> SyntaxNode:
        return self._parse_chain(
            "logical", ("or",), lambda: self._parse_chain("logical", ("and",), self._parse_not)
        )

    def _parse_not(self) -> SyntaxNode:
        if self._accept_token("not"):
            # Nunjucks compiles `not a == b` to `!a == b`, which negates only `a`.
            if (operand := self._parse_not())[0] == "binary":
                raise self._make_error(f"'not' before {operand[1]!r} without parentheses")
            return "not", operand
        value = self._parse_test()
        if self._accept_token("not"):
            self._expect_token("in")
            return "not", ("in", value, self._parse_test())
        return ("in", value, self._parse_test()) if self._accept_token("in") else value

    def _parse_test(self) -> SyntaxNode:
        value = self._parse_sum()
        if operator := self._accept_token(*_COMPARISONS):
            value = "binary", operator, value, self._parse_sum()
        if not self._accept_token("is"):
            return value
        is_negated = self._accept_token("not")
        if (name := self._take_name()) not in TESTS:
            raise self._make_error(f"the template test {name!r}")
        test = "test", name, [value, *self._parse_arguments()]
        return ("not", test) if is_negated else test

    def _parse_sum(self) -> SyntaxNode:
        # Nunjucks emits operators without parentheses, so JavaScript's precedence applies.
        return self._parse_chain(
            "binary",
            ("+", "-", "~"),
            lambda: self._parse_chain("binary", ("*", "/", "%"), self._parse_filtered),
        )

    def _parse_chain(
        self, kind: str, operators: tuple[str, ...], parse_operand: Callable[[], SyntaxNode]
    ) -> SyntaxNode:
        value = parse_operand()
        while operator := self._accept_token(*operators):
            value = kind, operator, value, parse_operand()
        return value

    def _parse_filtered(self) -> SyntaxNode:
        value = ("negate", self._parse_lookup()) if self._accept_token("-") else self._parse_lookup()
        while self._accept_token("|"):
            name, arguments = self._parse_filter()
            value = "filter", name, [value, *arguments]
        return value

    def _parse_filter(self) -> tuple[str, list[SyntaxNode]]:
        name = self._take_name()
        if name not in FILTERS or (name == "dump" and not DUMP_TAG.fullmatch(self._tag)):
            raise self._make_error(f"the template filter {name!r}")
        return name, self._parse_arguments()

    def _parse_arguments(self) -> list[SyntaxNode]:
        return self._parse_items(")", self._parse_expression) if self._accept_token("(") else []

    def _parse_lookup(self) -> SyntaxNode:
        value = self._parse_primary()
        while operator := self._accept_token(".", "["):
            value = (
                "member",
                value,
                ("literal", self._take_name()) if operator == "." else self._parse_expression(),
            )
            if operator == "[":
                self._expect_token("]")
            elif self._accept_token("("):
                raise self._make_error(f"calling the method {value[2][1]!r}")
        return value

    def _parse_primary(self) -> SyntaxNode:
        if self._accept_token("("):
            value = self._parse_expression()
            self._expect_token(")")
            return "group", value
        if self._accept_token("["):
            return "list", self._parse_items("]", self._parse_expression)
        if self._accept_token("{"):
            return "mapping", self._parse_items("}", self._parse_pair)
        token = self._tokens[-1] if self._tokens else " "
        if token[0] in "'\"":
            quoted = self._tokens.pop()[1:-1]
            return "literal", re.sub(r"(?s)\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), quoted)
        if token[0] in "0123456789":
            return "literal", float(self._tokens.pop())
        if (name := self._take_name()) in _CONSTANTS:
            return "literal", _CONSTANTS[name]
        if self._accept_token("("):
            return "call", name, self._parse_items(")", self._parse_call_argument)
        return "variable", name

    def _parse_call_argument(self) -> tuple[str | None, SyntaxNode | None]:
        return self._parse_parameter() if self._tokens[-2:-1] == ["="] else (None, self._parse_expression())

    def _parse_pair(self) -> tuple[str, SyntaxNode]:
        kind, key, *_ = self._parse_primary()
        if kind not in ("literal", "variable") or not isinstance(key, str):
            raise self._make_error()
        self._expect_token(":")
        return key, self._parse_expression()

    def _parse_items[T](self, closer: str, parse_item: Callable[[], T]) -> list[T]:
        items: list[T] = []
        while not self._accept_token(closer):
            if items:
                self._expect_token(",")
            items.append(parse_item())
        return items

    def _accept_token(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in tokens else None

    def _expect_token(self, token: str) -> None:
        if not self._accept_token(token):
            raise self._make_error()

    def _take_name(self) -> str:
        if not self._tokens or not self._tokens[-1].isidentifier():
            raise self._make_error()
        return self._tokens.pop()

    def _make_error(self, construct: str = "the template syntax") -> UnsupportedTemplateError:
        return UnsupportedTemplateError(f"{construct} is not supported in {self._tag:.60}.")
