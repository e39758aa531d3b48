"""Inspect a code object: the names that it loads and mutates, and its source."""

import ast
import copy
import dis
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

from errorbar.user_code.definitions import extract_definition

_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")


def walk_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and every code object nested in it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from walk_code_objects(constant)


@functools.lru_cache(maxsize=256)
def find_accessed_names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the global names that `code` reads, and the names that it mutates, which are its state."""
    read_names, mutated_names = set(), set()
    for nested_code in walk_code_objects(code):
        last_load: dict[Any, str] = {}
        previous = None
        for instruction in dis.get_instructions(nested_code):
            # In `seen[key] = 1`, the store starts where `seen` does.
            start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read_names.add(instruction.argval)
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
                instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
            ):
                mutated_names.add(instruction.argval)
            elif instruction.opname == "STORE_SUBSCR" and start in last_load:
                mutated_names.add(last_load[start])
            elif instruction.opname == "LOAD_ATTR" and instruction.argval in _MUTATORS and previous:
                mutated_names.add(previous)
            previous = instruction.argval if instruction.opname in _NAMED_LOADS else None
            if previous and start and start[1] is not None:
                last_load[start] = previous
    return read_names, mutated_names


@functools.lru_cache(maxsize=256)
def find_access_paths(code: types.CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Return each path, such as `self.stats["calls"]`, with its access: `load`, `store` or `change`."""
    accesses: list[tuple[str, tuple[str, ...]]] = []
    for nested_code in walk_code_objects(code):
        instructions = list(dis.get_instructions(nested_code))
        paths: dict[Any, tuple[str, ...]] = {}
        path: tuple[str, ...] = ()
        for before, instruction, after in zip(
            [instructions[0], *instructions],
            instructions,
            [*instructions[1:], instructions[-1]],
            strict=False,
        ):
            name, op = instruction.argval, instruction.opname
            # Every instruction of one path starts at the same source position.
            start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
            if op in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op:
                paths[start] = path = (name if isinstance(name, str) else name[-1],)
            elif op == "LOAD_ATTR":
                path = paths.get(start, ("",))
                accesses += [("change", path)] if name in _MUTATORS else []
                paths[start] = path = (*path, name)
                accesses.append(("load", path))
            elif op == "LOAD_CONST" and isinstance(name, str) and before.opname.startswith("LOAD_"):
                if after.opname in ("STORE_SUBSCR", "COPY") or after.argrepr == "[]":
                    previous_start = before.positions and (
                        before.positions.lineno,
                        before.positions.col_offset,
                    )
                    paths[previous_start] = path = (*paths.get(previous_start, ("",)), name)
            elif op == "STORE_GLOBAL" or (op == "STORE_DEREF" and name in code.co_freevars):
                accesses.append(("store", (name,)))
            elif op == "STORE_ATTR":
                accesses.append(
                    ("store", paths.get(start, ("",)) if before.opname == "SWAP" else (*path, name))
                )
            elif op == "STORE_SUBSCR":
                accesses.append(("change", paths.get(start, ("",))))
    return accesses


_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def find_source_definition(code: types.CodeType, *, rewritten: bool) -> dict[str, list[Any]] | None:
    """Return the serialized source of `code`, or `None` if its file no longer compiles to it.

    The file may have been edited since it was imported. `rewritten` code cannot be verified in this way.
    """
    if rewritten:
        linecache.checkcache(code.co_filename)
    nodes, compiled = _parse_source("".join(linecache.getlines(code.co_filename)))
    candidates = [node for node in nodes.get(code.co_firstlineno, ()) if _is_source_of(node, code)]
    if not candidates or not (rewritten or code in compiled):
        return None
    node = candidates[-1]
    if isinstance(node, ast.Lambda):
        return extract_definition(f"f = {ast.unparse(node)}".encode(), "f")
    normalized = copy.copy(node)
    normalized.name, normalized.decorator_list = "f", []
    return extract_definition(ast.unparse(normalized).encode(), "f")


@functools.lru_cache(maxsize=16)
def _parse_source(source: str) -> tuple[dict[int, list[_FunctionNode]], set[types.CodeType]]:
    """Return the functions that start on each line, outermost first, and the code objects of `source`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError, ValueError:
        return {}, set()
    nodes: dict[int, list[_FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _FunctionNode):
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault(first_line, []).append(node)
    return nodes, set(walk_code_objects(module))


def _is_source_of(node: _FunctionNode, code: types.CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    # One line can hold several lambdas.
    body = node.body
    return (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in code.co_positions()
