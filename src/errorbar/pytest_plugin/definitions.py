"""Describe a marked test, so that the base's version of it can be compared with head's.

A test's definition is its function, its parameters and what its assertions use. Fixtures, other helpers and
other constants may hold a prompt or a model's name, so they belong to the system.
"""

import ast
import contextlib
import functools
import inspect
import io
import os
import pickle
import sys
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, cast

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks
from msgspec import Struct

from errorbar.pytest_plugin.hooks import MARKER
from errorbar.user_code.closure_fingerprint import digest_data, serialize_code

TEST_DIRECTORY_NAMES = frozenset({"test", "tests"})
_CONSTANT_TYPES = (str, bytes, int, float, tuple, list, dict, set, frozenset)
_ASSERTING_CALLS = frozenset({"fail", "raises"})


class Parameter(Struct, frozen=True):
    digest: str
    pickled: bytes | None
    """`None` if the value cannot be sent to the base."""
    is_data: bool
    """Whether the value uses only types of the standard library and of test files."""


class TestDefinition(Struct, frozen=True, kw_only=True):
    """One marked test, or one parameter set of it."""

    id: str
    function_id: str
    """The node id without the parameters."""
    assertions_digest: str
    parameters: dict[str, Parameter]
    helper_files: tuple[str, ...]
    """The paths of the files with the test's function and its assertion helpers."""
    assertion_names: frozenset[str]
    """The names of that function, those helpers and the constants that they compare with."""
    is_active: bool
    """False if a marker skips the test or expects it to fail."""

    @property
    def parameters_digest(self) -> str:
        return digest_data({name: parameter.digest for name, parameter in self.parameters.items()})


def get_test_function(item: pytest.Function) -> Any:
    function = getattr(getattr(item.function, "hypothesis", None), "inner_test", item.function)
    return inspect.unwrap(function)


def get_parameters(item: pytest.Function) -> dict[str, Any]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def build_definition(item: pytest.Function, case_id: str, roots: Collection[str]) -> TestDefinition:
    """Describe `item`. A path under one of `roots` counts relative to it."""
    assert item.parent is not None
    function = get_test_function(item)
    function = getattr(function, "__func__", function)
    digest, files, names = _digest_assertions(function, item.cls, frozenset(roots))
    return TestDefinition(
        id=case_id,
        function_id=f"{item.parent.nodeid}::{item.originalname}",
        assertions_digest=digest,
        parameters={
            name: _describe_parameter(value, item.path, roots) for name, value in get_parameters(item).items()
        },
        helper_files=tuple({str(item.path), *files}),
        assertion_names=frozenset({item.originalname, *names}),
        is_active=_is_active(item),
    )


def list_marked_functions(items: Collection[pytest.Item]) -> list[pytest.Function]:
    return [item for item in items if isinstance(item, pytest.Function) and item.get_closest_marker(MARKER)]


def _is_active(item: pytest.Item) -> bool:
    try:
        return not (evaluate_skip_marks(item) or evaluate_xfail_marks(item))
    except Exception, pytest.fail.Exception:  # The test's setup reports an invalid condition.
        return True


class _ParameterPickler(pickle.Pickler):
    """Pickles a value, and finds whether it uses a class or a function from outside the test files."""

    def __init__(self, stream: io.BytesIO, test_path: Path) -> None:
        super().__init__(stream)
        self._test_path, self.is_data = test_path, True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            module = value.__module__ or ""
            path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
            is_standard = module.partition(".")[0] in sys.stdlib_module_names
            self.is_data &= is_standard or path == self._test_path or path.name == "conftest.py"
        return NotImplemented


def _describe_parameter(value: Any, test_path: Path, roots: Collection[str]) -> Parameter:
    digest, stream = digest_data(value, roots), io.BytesIO()
    pickler = _ParameterPickler(stream, test_path)
    with contextlib.suppress(Exception):
        pickler.dump(value)
        # A path into head's tree is of no use to the base.
        if not any(os.fsencode(root) in stream.getvalue() for root in roots):
            return Parameter(digest, stream.getvalue(), pickler.is_data)
    return Parameter(digest, None, is_data=False)


@functools.lru_cache(maxsize=16)
def _digest_assertions(
    test: Any, test_class: type | None, roots: frozenset[str]
) -> tuple[str, list[str], list[str]]:
    """Return a digest of `test` with its assertion helpers and constants, and their files and names."""
    if not isinstance(test, FunctionType):
        return "", [], []
    functions, constants, names = [test], [], []
    for function in functions:
        tree = _parse_function(function)
        operands = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)]
        for node in (node for operand in operands for node in _walk_outside_calls(operand)):
            if isinstance(value := _resolve_name(node, function, test_class), _CONSTANT_TYPES):
                constants.append(value)
                names.append(ast.unparse(node).rpartition(".")[2])
        predicates = [
            operand.operand if isinstance(operand, ast.UnaryOp) else operand for operand in operands
        ]
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            helper = _resolve_name(call.func, function, test_class)
            if not isinstance(helper, FunctionType) or helper in functions:
                continue
            path = Path(helper.__code__.co_filename)
            is_local = str(path) == function.__code__.co_filename or path.name == "conftest.py"
            is_in_tests = path.parent.name in TEST_DIRECTORY_NAMES
            if (is_local and call in predicates) or ((is_local or is_in_tests) and _has_assertion(helper)):
                functions.append(helper)
    definitions = [serialize_code(function.__code__, rewritten=True) for function in functions]
    files = [function.__code__.co_filename for function in functions[1:]]
    names += [function.__name__ for function in functions]
    return digest_data([definitions, constants], roots), files, names


def _parse_function(function: FunctionType) -> ast.AST:
    """Return the body of `function`, which is empty if there is no source."""
    try:
        definition = ast.parse(f"if 1:\n{textwrap.indent(inspect.getsource(function), ' ')}").body[0]
        return ast.Module(cast(Any, definition).body[0].body, [])
    except OSError, SyntaxError, AttributeError:
        return ast.Module([], [])


def _has_assertion(function: FunctionType) -> bool:
    return any(
        isinstance(node, ast.Assert) or (isinstance(node, ast.Attribute) and node.attr in _ASSERTING_CALLS)
        for node in ast.walk(_parse_function(function))
    )


def _walk_outside_calls(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of an expression, except the arguments of its calls, which may go to the system."""
    yield node
    for child in [node.func] if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from _walk_outside_calls(child)


def _resolve_name(node: ast.AST, function: FunctionType, test_class: type | None) -> Any:
    """Return the value of a global name in `function`, or of an attribute of a module or of `self`."""
    match node:
        case ast.Name(id=name) if name not in function.__code__.co_varnames:
            return function.__globals__.get(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return inspect.getattr_static(test_class, name, None)
        case ast.Attribute(value=parent, attr=name):
            module = _resolve_name(parent, function, test_class)
            return vars(module).get(name) if isinstance(module, ModuleType) else None
    return None
