"""Isolate a test's parameters between trials, and reject a test that returns a value."""

import abc
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, Protocol

import msgspec
import numpy as np
import pytest

_InstanceState = tuple[dict[str, Any], dict[int, Any]]
"""An instance's `__dict__`, and its slot values by index."""

_IMMUTABLE_TYPES = frozenset({str, bytes, int, float, bool, types.NoneType})
_PACKAGE_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


@contextlib.contextmanager
def isolate_parameters(item: pytest.Function) -> Iterator[None]:
    """Give `item` a fresh copy of its function-scoped parameters. Those of wider scopes stay shared."""
    if not hasattr(item, "callspec"):
        yield
        return
    params, scopes = item.callspec.params, item.callspec._arg2scope
    originals = {name: value for name, value in params.items() if scopes[name].value == "function"}
    copies, instances = _copy_parameters(originals)
    original_states = [_get_state(instance) for instance, _ in instances]
    params.update(copies)
    for instance, state in instances:
        _set_state(instance, state)
    try:
        yield
    finally:
        params.update(originals)
        for (instance, _), state in zip(instances, original_states, strict=True):
            _set_state(instance, state)


def _copy_parameters(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[tuple[Any, _InstanceState]]]:
    """Return a deep copy, and each instance of a user's class within it with a copy of its attributes.

    Such an instance keeps its identity, because a test may compare it with `is` or the default `==`.
    """
    memo: dict[int, Any] = {}
    instances: list[tuple[Any, _InstanceState]] = []
    pending: list[Any] = [parameters]
    seen: dict[int, Any] = {}
    while pending:
        if type(value := pending.pop()) in _IMMUTABLE_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        if (children := _list_children(value)) is not None:
            pending += children
        elif _is_user_class(type(value)):
            memo[id(value)] = value
            instances.append((value, state := _get_state(value)))
            pending += state
        else:
            memo[id(value)] = _copy_library_object(value)
    return copy.deepcopy((parameters, instances), memo)


def _is_user_class(value_type: type) -> bool:
    """Return whether `value_type` and its bases are outside the standard library and installed packages."""
    bases = [base for base in value_type.__mro__ if base not in (object, abc.ABC, Generic, Protocol)]
    return bool(bases) and not any(_is_library_module(base.__module__) for base in bases)


@functools.cache
def _is_library_module(name: str) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    file = getattr(module, "__file__", None)
    if file is None or not file.endswith(".py"):
        return True
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or not _PACKAGE_DIRECTORIES.isdisjoint(
        path.parts
    )


def _copy_library_object(value: Any) -> Any:
    """Return a deep copy, or `value` itself if it is a sentinel or owns a resource such as a lock."""
    if hasattr(type(value), "__del__") and not isinstance(value, io.StringIO | io.BytesIO):
        return value  # The finalizer of a copy could close the resource.
    try:
        is_stateless = value.__reduce_ex__(4)[1:] == ((type(value),), None, None, None)
        return value if is_stateless else copy.deepcopy(value)
    except Exception:
        return value


def _list_slots(instance: Any) -> list[types.MemberDescriptorType]:
    members = (member for base in type(instance).__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _get_state(instance: Any) -> _InstanceState:
    slots = {}
    for index, slot in enumerate(_list_slots(instance)):
        with contextlib.suppress(AttributeError):
            slots[index] = slot.__get__(instance)
    return dict(vars(instance)) if type(instance).__dictoffset__ else {}, slots


def _set_state(instance: Any, state: _InstanceState) -> None:
    attributes, slots = state
    if type(instance).__dictoffset__:
        vars(instance).clear()
        vars(instance).update(attributes)
    for index, slot in enumerate(_list_slots(instance)):
        with contextlib.suppress(AttributeError):
            if index in slots:
                slot.__set__(instance, slots[index])
            else:
                slot.__delete__(instance)


def _list_children(value: Any) -> list[Any] | None:
    """Return the objects that `value` contains, or `None` if it is not a known container type."""
    value_type = type(value)
    if isinstance(value, dict):
        children = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque | bytearray):
        children = list(value)
    elif dataclasses.is_dataclass(value_type):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value_type)]
    elif isinstance(value, msgspec.Struct):
        children = list(msgspec.structs.astuple(value))
    elif hasattr(value_type, "__pydantic_fields_set__"):
        children = [*(value.__pydantic_private__ or {}).values(), *(value.__pydantic_extra__ or {}).values()]
    elif isinstance(value, np.ndarray):
        children = list(value.flat) if value.dtype == object else []
    elif _is_data_frame_type(value_type):
        return []
    elif value_type is types.MethodType:
        return [value.__self__]
    elif value_type is functools.partial:
        children = [value.func, value.args, value.keywords]
    elif value_type is types.SimpleNamespace:
        children = []
    else:
        return None
    return [*children, *getattr(value, "__dict__", {}).values()]


def _is_data_frame_type(value_type: type) -> bool:
    return value_type.__module__.partition(".")[0] in ("pandas", "polars") and hasattr(
        value_type, "__array__"
    )


@contextlib.contextmanager
def forbid_return_value(item: pytest.Function) -> Iterator[None]:
    """Raise `TypeError` if the test returns a value.

    This wraps the test function itself, because async test runners discard the return value.
    """
    test = item.obj

    @functools.wraps(test)
    def call_test(*arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        _reject_return_value(test(*arguments, **keywords))

    @functools.wraps(test)
    async def call_test_async(*arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        _reject_return_value(await test(*arguments, **keywords))

    item.obj = call_test_async if inspect.iscoroutinefunction(test) else call_test
    try:
        yield
    finally:
        item.obj = test


def _reject_return_value(result: object) -> None:
    __tracebackhide__ = True
    if result is not None:
        raise TypeError(f"the test returned a {type(result).__name__}, which grades nothing. Use assert.")
