"""Keep a Python process of the base away from head's files.

Imports that would resolve in head's tree are redirected to the base's, and any other access is recorded and
refused. This file is copied beside its configuration and loaded when an interpreter starts. That interpreter
is the app's, so the file uses only the standard library, and syntax that Python 3.9 accepts.
"""

# ruff: noqa: PTH113, PTH118, PTH120, PTH123 (importing pathlib slows every start)

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

from importlib.machinery import PathFinder  # noqa: E402

CONFIG_NAME = "guard.config"
_PATH_ARGUMENT_COUNTS = {
    "open": 1,
    "os.chdir": 1,
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "os.truncate": 1,
    "sqlite3.connect": 1,
    "ctypes.dlopen": 1,
}


def is_within(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory.rstrip(os.sep) + os.sep)


class ImportGuard:
    """A meta path finder and an audit hook."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._head_root: str = config["head_root"]
        self._base_root: str = config["base_root"]
        self._shared_directories: list[str] = config["shared_directories"]
        self._violations_path: str = config["violations_path"]
        self._package_directories: dict[str, list[str]] = config["package_directories"]
        self._fallback_directories: list[str] = config["fallback_directories"]
        self._mapped_sys_path: list[str] = []

    def is_head_path(self, path: str) -> bool:
        path = os.path.realpath(path)
        return is_within(path, self._head_root) and not any(
            is_within(path, directory) for directory in self._shared_directories
        )

    def map_path(self, path: str) -> str:
        """Return the base's counterpart of `path` if that is in head's tree, or else `path`."""
        if not isinstance(path, str) or not self.is_head_path(path):
            return path
        return self._base_root + os.path.realpath(path)[len(self._head_root) :]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if sys.path != self._mapped_sys_path:
            sys.path[:] = self._mapped_sys_path = [self.map_path(entry) for entry in sys.path]
        if name in self._package_directories:
            # The installed package is a copy of head's, so it is never a fallback.
            return self._find_in(name, self._package_directories[name])
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return self._redirect_spec(name, spec)
        # An editable install does not know a package that head has renamed or removed.
        return PathFinder.find_spec(name, self._fallback_directories) if path is None else None

    def _redirect_spec(self, name: str, spec: ModuleSpec) -> ModuleSpec:
        if not (spec.has_location and spec.origin):
            locations = list(spec.submodule_search_locations or ())
            if any(map(self.is_head_path, locations)):
                spec.submodule_search_locations = [self.map_path(location) for location in locations]
            return spec
        if not self.is_head_path(spec.origin):
            return spec
        origin = self.map_path(spec.origin)
        if os.path.isfile(origin):
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, origin) or spec
        directory = os.path.dirname(origin)
        is_package = spec.submodule_search_locations is not None
        return self._find_in(name, [os.path.dirname(directory) if is_package else directory])

    def _find_in(self, name: str, directories: list[str]) -> ModuleSpec:
        spec = PathFinder.find_spec(name, directories)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} in the base", name=name)
        if spec.origin is None:
            # A namespace package would recompute its path from `sys.path`.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec

    def audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PATH_ARGUMENT_COUNTS:
            paths = list(arguments[: _PATH_ARGUMENT_COUNTS[event]])
        elif event == "subprocess.Popen":
            from shutil import which

            executable, argv, directory, env = arguments
            program = which(os.fsdecode(executable), path=os.pathsep.join(os.get_exec_path(env)))
            paths = [program, directory, *(argv if isinstance(argv, (list, tuple)) else ())]
        else:
            return
        for path in paths:
            if isinstance(path, (str, bytes, os.PathLike)):
                self._check_access(os.fsdecode(path))

    def _check_access(self, path: str) -> None:
        if "\0" not in path and self.is_head_path(path):
            with open(self._violations_path, "ab") as violations:
                violations.write(os.fsencode(os.path.realpath(path)) + b"\n")
            raise PermissionError(f"the base may not use {path}, which is in head's tree")


def install_guard() -> None:
    """Install the guard once, ahead of every other finder."""
    guard = next((finder for finder in sys.meta_path if isinstance(finder, ImportGuard)), None)
    if guard is None:
        with open(os.path.join(os.path.dirname(__file__), CONFIG_NAME), "rb") as file:
            guard = ImportGuard(marshal.load(file))
        sys.addaudithook(guard.audit_event)
    else:
        sys.meta_path.remove(guard)
    sys.meta_path.insert(0, guard)


def run_shadowed_sitecustomize() -> None:
    """Run the `sitecustomize` module that the guard's own hides, if there is one."""
    directory = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != directory])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))
