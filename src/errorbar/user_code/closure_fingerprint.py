"""Fingerprint an in-memory callable by its code and captured values, excluding its mutable state."""

import argparse
import enum
import functools
import inspect
import os
import re
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Hashable
from pathlib import PurePath
from typing import Any

from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.user_code.code_inspection import find_access_paths, find_accessed_names, find_source_definition


def digest_callable(target: object) -> str:
    return compute_digest(
        encode_canonical_json(
            FingerprintSerializer(follow_code=True, state=find_mutable_state(target)).serialize_callable(
                target
            )
        )
    )


def digest_data(value: object, roots: Collection[str] = ()) -> str:
    """Digest `value`, using only the names of functions and classes, and paths relative to `roots`."""
    return compute_digest(
        encode_canonical_json(FingerprintSerializer(follow_code=False, roots=roots).serialize_value(value))
    )


_INSTALL_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MAX_DEPTH = 40


def replace_root_paths(text: str, roots: Collection[str]) -> str:
    for root in sorted(roots, key=len, reverse=True):
        if root in text:
            text = re.sub(rf"(?<![\w.]){re.escape(root)}(?={re.escape(os.sep)}|$)", "<root>", text)
    return text


def serialize_code(code: types.CodeType, *, rewritten: bool = False) -> Any:
    """Return `code` as data, without the function's name, decorators, comments or formatting."""
    return find_source_definition(code, rewritten=rewritten) or _serialize_bytecode(code)


def _serialize_bytecode(code: types.CodeType) -> Any:
    serializer = FingerprintSerializer(follow_code=False)
    constants = [
        _serialize_bytecode(constant) if inspect.iscode(constant) else serializer.serialize_value(constant)
        for constant in code.co_consts
    ]
    names = [code.co_names, code.co_varnames, code.co_freevars]
    return [code.co_code.hex(), code.co_exceptiontable.hex(), names, constants]


def is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return (
        module in sys.builtin_module_names or file.startswith(_INSTALL_DIRECTORIES) or "site-packages" in file
    )


def _get_qualified_name(value: Any) -> str:
    # The module is omitted, because whether it is `__main__` depends on how the file was started.
    return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", ""))


class FingerprintSerializer:
    """Converts Python values to JSON data that is stable across processes."""

    def __init__(
        self,
        *,
        follow_code: bool,
        state: Collection[tuple[int, str]] = (),
        methods: Collection[str] | None = None,
        roots: Collection[str] = (),
    ) -> None:
        """Exclude the members in `state` and, if `methods` is given, every method that is not in it."""
        self._follow_code, self._state, self._methods, self._roots = follow_code, state, methods, roots
        self.instances: dict[type, list[Any]] = {}
        self.skipped_methods: set[str] = set()
        self._ancestor_ids: list[int] = []
        self.functions: dict[types.FunctionType, int] = {}

    def serialize_callable(self, target: Any) -> Any:
        """Serialize `target`. A function is serialized by its code, even if it is in an installed package."""
        return (
            self._serialize_function(target) if inspect.isfunction(target) else self.serialize_value(target)
        )

    def serialize_value(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return [_get_qualified_name(type(value)), value.name, self.serialize_value(value.value)]
        if self._roots and isinstance(value, str | PurePath):
            relative = replace_root_paths(str(value), self._roots)
            if relative != str(value):
                return ["path", relative.replace(os.sep, "/")]
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return ascii(value)
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) > _MAX_DEPTH:
            return "..."
        self._ancestor_ids.append(id(value))
        try:
            return self._serialize_compound(value)
        finally:
            self._ancestor_ids.pop()

    def _serialize_compound(self, value: Any) -> Any:
        if isinstance(value, dict | types.MappingProxyType):
            keys = [key for key in value if (id(value), key) not in self._state]
            return {
                "items": sorted(
                    ([self.serialize_value(key), self.serialize_value(value[key])] for key in keys),
                    key=encode_canonical_json,
                )
            }
        if isinstance(value, set | frozenset):
            return {"set": sorted(map(self.serialize_value, value), key=encode_canonical_json)}
        if isinstance(value, list | tuple | deque):
            return [self.serialize_value(item) for item in value]
        if isinstance(value, functools.partial):
            return [
                self.serialize_value(value.func),
                self.serialize_value(value.args),
                self.serialize_value(value.keywords),
            ]
        if inspect.ismethod(value) and not is_installed(type(value.__self__).__module__):
            return [
                self.serialize_value(value.__func__),
                self._serialize_instance(value.__self__, value.__func__),
            ]
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return [
                _get_qualified_name(value),
                self.serialize_value(value.__self__),
                self.serialize_value(getattr(value, "__func__", None)),
            ]
        if inspect.ismodule(value):
            return _get_qualified_name(value)
        if inspect.isfunction(value) or inspect.isclass(value):
            if not self._follow_code:
                return _get_qualified_name(value)
            if inspect.isclass(value):
                return [_get_qualified_name(value), self.serialize_value(self._select_class_members(value))]
            # A library's decorator takes the name and module of the user's function inside it.
            if is_installed(value.__globals__.get("__name__")):
                return [_get_qualified_name(value), self.serialize_value(getattr(value, "__wrapped__", None))]
            return self._serialize_function(value)
        return [_get_qualified_name(type(value)), self._serialize_instance(value)]

    def _select_class_members(self, class_: type) -> dict[str, Any]:
        members = {
            name: member
            for name, member in get_class_members(class_).items()
            if (id(class_), name) not in self._state
        }
        if self._methods is None:
            return members
        uncalled = {
            name
            for name, member in members.items()
            if inspect.isfunction(member) and name not in self._methods
        }
        self.skipped_methods |= uncalled
        return {name: member for name, member in members.items() if name not in uncalled}

    def _serialize_function(self, function: types.FunctionType) -> Any:
        if function in self.functions:
            return self.functions[function]
        self.functions[function] = len(self.functions)
        code, namespace = function.__code__, function.__globals__
        read_names, mutated_names = find_accessed_names(code)
        captured = {
            name: namespace[name]
            for name in read_names
            if name in namespace and not name.startswith(("__", "@"))
        }
        mutated_names = mutated_names | {name for name in captured if (id(namespace), name) in self._state}
        # As with a function in a file, an imported function or class contributes only its name.
        captured |= {
            name: _get_qualified_name(value)
            for name, value in captured.items()
            if (inspect.isclass(value) or inspect.isfunction(value))
            and value.__module__ != function.__module__
            and "<locals>" not in _get_qualified_name(value)
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            mutated_names |= {name} if (id(cell), "cell_contents") in self._state else set()
            try:
                captured[name] = cell.cell_contents
            except ValueError:
                captured.pop(name, None)
        settings = {
            name: self.serialize_value(captured[name])
            for name in sorted(captured)
            if name not in mutated_names
        }
        return [
            serialize_code(code),
            self.serialize_value(function.__defaults__),
            self.serialize_value(function.__kwdefaults__),
            settings,
        ]

    def _serialize_instance(self, value: Any, method: Any = None) -> Any:
        class_ = type(value)
        if not is_installed(class_.__module__) or class_ in (types.SimpleNamespace, argparse.Namespace):
            # Attributes that the called method mutates are state. Those that others mutate may be settings.
            call = method or get_class_members(class_).get("__call__")
            state = find_accessed_names(call.__code__)[1] if inspect.isfunction(call) else set()
            slots = [name for base in class_.__mro__ for name in getattr(base, "__slots__", ())]
            names = {
                *getattr(value, "__dict__", ()),
                *slots,
                *getattr(class_, "__struct_fields__", ()),
            } - state
            names = {name for name in names if (id(value), name) not in self._state}
            self.instances.setdefault(class_, []).append(value)
            attributes = {
                name: getattr(value, name, None) for name in sorted(names) if not name.startswith("__")
            }
            return [self.serialize_value(class_), self.serialize_value(attributes)]
        if hasattr(class_, "pattern") and hasattr(class_, "flags"):
            return self.serialize_value([value.pattern, int(value.flags)])
        for export in ("tolist", "to_dict"):  # Arrays and data frames, whose repr is truncated.
            if hasattr(class_, export) and hasattr(class_, "shape"):
                return self.serialize_value(getattr(value, export)())
        if hasattr(class_, "to_list"):
            return self.serialize_value(value.to_list())
        if (inner := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            return self.serialize_value(inner)
        # Dates, paths and decimals are values. A client or a lock is not, and differs in every process.
        is_value = isinstance(value, Hashable) and any("__eq__" in vars(base) for base in class_.__mro__[:-1])
        is_value |= class_.__module__ == "operator"
        return re.sub(r" at 0x[0-9a-f]+", "", ascii(value)) if is_value else None


def get_class_members(class_: type) -> dict[str, Any]:
    """Return the user-defined methods and constants of `class_` and its bases."""
    members = {}
    for base in (base for base in reversed(class_.__mro__) if not is_installed(base.__module__)):
        for name, member in vars(base).items():
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if name == "__call__" or not name.startswith(("__", "_abc_")):
                members[name] = member
    return members


_COMMON_METHODS = {name for kind in (dict, list, set, str) for name in dir(kind)}


def find_mutable_state(target: object) -> set[tuple[int, str]]:
    """Return the members that `target` mutates, each as the id of its container and its name."""
    called_names = {"__call__"}
    while True:
        serializer = FingerprintSerializer(follow_code=True, methods=called_names)
        serializer.serialize_callable(target)
        state, known_count = set(), len(called_names)
        instances = serializer.instances
        methods = {
            class_: set(filter(inspect.isfunction, get_class_members(class_).values()))
            for class_ in instances
        }
        for function in serializer.functions:
            code = function.__code__
            receivers = [
                item for class_ in instances if function in methods[class_] for item in instances[class_]
            ]
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            for action, path in find_access_paths(code):
                if path[0] in code.co_varnames:
                    containers, rest = receivers if path[0] == code.co_varnames[0] else [], path[1:]
                elif path[0] in cells:
                    containers, rest = [cells[path[0]]], ("cell_contents", *path[1:])
                else:
                    containers, rest = [function.__globals__], path
                for name in rest[:-1]:
                    containers = [
                        inner for item in containers if (inner := _get_static_member(item, name)) is not None
                    ]
                if action == "load":
                    # `seen.update()` on a built-in type does not call a user-defined `update` method.
                    if path[-1] not in _COMMON_METHODS or any(
                        not is_installed(type(item).__module__) for item in containers
                    ):
                        called_names.add(path[-1])
                elif rest:
                    containers = [*containers, *map(type, containers)] if action == "change" else containers
                    state |= {(id(item), rest[-1]) for item in containers}
        if len(called_names) == known_count or not called_names & serializer.skipped_methods:
            return state


def _get_static_member(container: Any, name: str) -> Any:
    """Return the member `name` of `container`, or `None`, without running a property."""
    if isinstance(container, dict):
        return dict.get(container, name)
    value = inspect.getattr_static(container, name, None)
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        try:
            return getattr(container, name)
        except AttributeError, ValueError:
            return None
    return value
