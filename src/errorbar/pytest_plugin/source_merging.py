"""Merge head's tests and assertions into the base's version of a test file, which keeps its prompts."""

import ast
import re
from collections.abc import Collection, Iterator
from typing import Any, TypeIs

_SETTING_NAME = re.compile(r"(\w*_)?(prompt|system|instructions?|model|temperature)(_\w*)?", re.IGNORECASE)

type _Function = ast.FunctionDef | ast.AsyncFunctionDef


def merge_test_source(base_source: bytes, head_source: bytes, assertion_names: Collection[str]) -> str | None:
    """Return the base's module with head's tests, `assertion_names` and new definitions.

    Return `None` if that would keep nothing that head has edited or removed, or if a source is invalid.
    """
    try:
        base, head = ast.parse(base_source), ast.parse(head_source)
    except SyntaxError, ValueError:
        return None
    merger = _Merger(assertion_names)
    base.body = merger.merge_bodies(base.body, head.body)
    return ast.unparse(base) if merger.keeps_edited_code else None


class _Merger:
    def __init__(self, assertion_names: Collection[str]) -> None:
        self._assertion_names = assertion_names
        self.keeps_edited_code = False

    def merge_bodies(self, base_body: list[ast.stmt], head_body: list[ast.stmt]) -> list[ast.stmt]:
        """Return `base_body`, followed by those of head's statements that add or replace a definition."""
        base_by_name = {name: statement for statement in base_body for name in _list_bound_names(statement)}
        head_dumps = set(map(ast.dump, head_body))
        head_names = {name for statement in head_body for name in _list_bound_names(statement)}
        replaced_names, additions = set[str](), list[ast.stmt]()
        for statement in head_body:
            names = _list_bound_names(statement)
            original = base_by_name.get(names[0]) if names else None
            if isinstance(statement, ast.ClassDef) and isinstance(original, ast.ClassDef):
                original.body = self.merge_bodies(original.body, statement.body)
            elif any(name in self._assertion_names or name not in base_by_name for name in names):
                if _is_function(statement) and _is_function(original):
                    self._restore_settings(original, statement)
                if not (isinstance(statement, ast.ImportFrom) and statement.module == "__future__"):
                    additions.append(statement)
            else:
                continue
            replaced_names.update(names)
        for statement in base_body:
            names = _list_bound_names(statement)
            is_edited = bool(head_names.intersection(names) - replaced_names) or not names
            self.keeps_edited_code |= is_edited and ast.dump(statement) not in head_dumps
        return base_body + additions

    def _restore_settings(self, base: _Function, head: _Function) -> None:
        """Give `head` the model settings that are written in `base`, as in `system="..."`."""
        before = ast.dump(head)
        base_values = dict(_iter_settings(base))
        head_settings = list(_iter_settings(head))
        keys = [key for key, _ in head_settings]
        for key, node in head_settings:
            if key in base_values and keys.count(key) == 1:
                node.value = base_values[key].value
        if ast.dump(base.args) == ast.dump(head.args):
            head.decorator_list = base.decorator_list
        self.keeps_edited_code |= ast.dump(head) != before


def _is_function(node: ast.AST | None) -> TypeIs[_Function]:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)


def _list_bound_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name for alias in aliases]
        case ast.Assign() | ast.AnnAssign():
            nodes = ast.walk(statement)
            return [
                node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ]
    return []


def _iter_settings(function: _Function) -> Iterator[tuple[str, Any]]:
    """Yield a key and the node that has the value, for each model setting in `function`."""
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) if _SETTING_NAME.fullmatch(name):
                yield f"variable {name}", node
            case ast.keyword(arg=str(name)) if _SETTING_NAME.fullmatch(name):
                yield f"argument {name}", node
            case ast.Dict(values=[ast.Constant(value="system" | "developer"), ast.Constant() as content]):
                yield "system message", content
