"""Extract the source that one name depends on, so that unrelated edits do not change its fingerprint."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)


def extract_definition(source: bytes, name: str) -> dict[str, list[Any]]:
    """Return the top-level statements that define `name` and its dependencies in `source`, as data."""
    statements_by_name = defaultdict(list)
    for statement in _iter_import_time_statements(ast.parse(source)):
        for target in _find_bound_names([statement]) | _find_mutated_names(statement):
            statements_by_name[target].append(statement)

    definitions: dict[str, list[Any]] = {}
    pending_names = [name]
    while pending_names:
        current = pending_names.pop()
        if current in statements_by_name and current not in definitions:
            definitions[current] = _serialize_node(statements_by_name[current])
            pending_names.extend(_find_free_names(statements_by_name[current]))
    return definitions


def _iter_import_time_statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Yield the statements that run on import, with one statement for each imported name."""
    for statement in module.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                yield single
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.orelse
        else:
            yield statement


def _walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, without entering a nested scope."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _walk_scope(ast.iter_child_nodes(node))


def _find_bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    declared_global: set[str] = set()
    for node in _walk_scope(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Global():
                declared_global.update(node.names)
            case _ if isinstance(label := getattr(node, "name", None), str):  # def, class, except-as, case-as
                names.add(label)
    return names - declared_global


def _find_mutated_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` mutates in place, as `TABLE[key] = 1` and `WORDS.append(x)` do."""
    names: set[str] = set()
    for node in _walk_scope([statement]):
        match node:
            case (
                ast.Attribute(value=owner, ctx=ast.Store() | ast.Del())
                | ast.Subscript(value=owner, ctx=ast.Store() | ast.Del())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=owner)))
            ):
                while isinstance(owner, ast.Attribute | ast.Subscript):
                    owner = owner.value
                if isinstance(owner, ast.Name):
                    names.add(owner.id)
    return names


def _find_free_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the free variables of `nodes`. A parameter `answer` shadows a top-level function `answer`."""
    names: set[str] = set()
    for node in _walk_scope(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, _SCOPES):
            children = list(ast.iter_child_nodes(node))
            names |= (_find_free_names(children) - _find_bound_names(children)) | _find_free_names(
                _get_outer_scope_nodes(node)
            )
    return names


def _get_outer_scope_nodes(scope: ast.AST) -> list[ast.AST]:
    """Return the nodes of `scope` that its enclosing scope evaluates, such as a parameter's default."""
    if isinstance(scope, _COMPREHENSIONS):
        return [scope.generators[0].iter]
    if isinstance(scope, _FUNCTIONS):
        return [scope.args, *getattr(scope, "decorator_list", ())]
    return list(ast.iter_child_nodes(scope))


def _serialize_node(node: Any) -> Any:
    """Return `node` as data. Unlike `ast.dump`, omit the fields that new Python versions add."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Some versions pad an f-string with empty constants.
        return ["JoinedStr", [part for part in _serialize_node(node.values) if part != "''"]]
    if isinstance(node, ast.AST):
        fields = {key: _serialize_node(value) for key, value in ast.iter_fields(node) if key != "is_lazy"}
        return [type(node).__name__, {key: value for key, value in fields.items() if value not in (None, [])}]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
