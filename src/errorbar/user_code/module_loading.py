"""Import a user's module, isolated from modules of the same name that belong to other suites."""

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from errorbar.records.digest import compute_source_digest
from errorbar.user_code.execution import describe_exception
from errorbar.user_code.parent_imports import ParentFinder, list_project_parents

_MODULES: dict[tuple[Path, str], types.ModuleType] = {}


_VARIABLES_SET_BY_IMPORTS: dict[str, tuple[str | None, str | None]] = {}
"""The original and the new value of each environment variable that importing a user's module changed."""
_IMPORT_INTERVALS: list[tuple[int, int]] = []


def get_import_intervals() -> list[tuple[int, int]]:
    """Return the Unix times, in ns, at which each import of a user's module started and ended."""
    return _IMPORT_INTERVALS


def get_environment_before_imports() -> dict[str, str]:
    """Return `os.environ` without the changes that users' modules made on import, as by loading `.env`."""
    originals = {
        name: old for name, (old, new) in _VARIABLES_SET_BY_IMPORTS.items() if os.environ.get(name) == new
    }
    return {name: value for name, value in {**os.environ, **originals}.items() if value is not None}


@contextlib.contextmanager
def _record_import_effects() -> Iterator[None]:
    before, originals = dict(os.environ), get_environment_before_imports()
    started_ns = time.time_ns()
    yield
    _IMPORT_INTERVALS.append((started_ns, time.time_ns()))
    for name in {name for name, _ in before.items() ^ os.environ.items()}:
        _VARIABLES_SET_BY_IMPORTS[name] = originals.get(name), os.environ.get(name)


def load_module(module_reference: str, base_directory: Path) -> tuple[types.ModuleType, str]:
    """Import `module_reference`, a file or a module name. Return the module and a digest of its source."""
    path = (base_directory / module_reference).resolve() if module_reference.endswith(".py") else None
    if path and not path.is_file():
        raise ValueError(f"there is no file {base_directory / module_reference}.")
    activate_import_root(
        path.parent if path else base_directory.resolve(), path or module_reference.partition(".")[0]
    )
    try:
        if path is None:
            with contextlib.nullcontext() if module_reference in sys.modules else _record_import_effects():
                module = importlib.import_module(module_reference)
            file = getattr(module, "__file__", None)
            return module, compute_source_digest(Path(file).read_bytes() if file else b"")
        source = path.read_bytes()
        key = (path, compute_source_digest(source))
        if key not in _MODULES:
            _MODULES[key] = _execute_module(path, source, f"errorbar_suite_{len(_MODULES)}_{path.stem}")
        return _MODULES[key], key[1]
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot import {module_reference}: {describe_exception(error)}") from error


def _execute_module(path: Path, source: bytes, name: str) -> types.ModuleType:
    # Compiled from source: cached bytecode misses an edit of equal length within one second.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _record_import_effects():
        exec(compile(source, path, "exec"), vars(module))
    return module


_ENTRIES: dict[Path, set[Path | str]] = {}
"""The files and module names that were loaded from each directory. The last directory is the active one."""
_PARENT_FINDER = ParentFinder()
_SHADOWED_MODULES: dict[tuple[Path, str], dict[str, types.ModuleType]] = {}
_INSTALL_DIRECTORIES = tuple(
    str(Path(sysconfig.get_path(name)).resolve()) for name in ("stdlib", "purelib", "platlib")
)


def activate_import_root(root: Path, entry: Path | str) -> None:
    """Make `import` resolve the modules in `root`, shadowing any of the same name from another directory.

    The parents of `root` within its project are searched last, so that `evals/` can import `app/`.
    Code that has already imported a module keeps it. Raise `ValueError` if a deferred import would resolve to
    the wrong module.
    """
    if sys.path[:1] == [str(root)] and next(reversed(_ENTRIES), None) == root and entry in _ENTRIES[root]:
        return
    directories = _locate_modules(root)
    known_directories, shadowing_roots = {*_ENTRIES}, dict[str, Path]()
    for other_root, entries in _ENTRIES.items():
        if other_root == root or str(other_root) not in sys.path:
            continue
        others = _locate_modules(other_root)
        known_directories.update(others.values())
        shared_names = {name for name in directories.keys() & others if others[name] != directories[name]}
        if shared_names and (
            deferred_names := shared_names & _find_imported_modules(other_root, others, entries)[1]
        ):
            name = min(deferred_names)
            raise ValueError(
                f"{others[name]} and {directories[name]} each have a module {name!r}, and the first imports "
                "it while it runs, so it would get the wrong one. Import it at the top of the file, or "
                "rename one."
            )
        # An earlier root is on `sys.path`, so it precedes the parents of this one.
        shadowing_roots |= {
            name: other_root
            for name in shared_names
            if others[name] == other_root and directories[name] != root
        }
    import_roots = {name: _find_import_root(name) for name in sorted(directories.keys() & sys.modules.keys())}
    conflicts = {name: path for name, path in import_roots.items() if path and path != directories[name]}
    if (
        unresolved := {name: path for name, path in conflicts.items() if path not in known_directories}
        | shadowing_roots
    ):
        for name in sorted(unresolved.keys() & _find_imported_modules(root, directories, [entry])[0]):
            raise ValueError(
                f"the module {name!r} was already imported from {unresolved[name]}, and would be used in "
                f"place of the one in {directories[name]}. Rename one, or run this suite in a process of "
                "its own."
            )
    for name in conflicts.keys() - unresolved.keys():
        _SHADOWED_MODULES[conflicts[name], name] = {
            submodule: sys.modules.pop(submodule) for submodule in _list_loaded_submodules(name)
        }
    for name in directories.keys() - sys.modules.keys():
        sys.modules.update(_SHADOWED_MODULES.pop((directories[name], name), {}))
    _ENTRIES[root] = _ENTRIES.pop(root, set()) | {entry}
    sys.path[:] = [str(root), *(path for path in sys.path if path != str(root))]
    _PARENT_FINDER.activate(
        {name: directory for name, directory in directories.items() if directory != root},
        frozenset(name for name in _ENTRIES[root] if isinstance(name, str)),
    )


def _locate_modules(root: Path) -> dict[str, Path]:
    """Return the directory of each module in `root`, and of each in its parents that is not installed."""
    search_paths = [path for path in sys.path if Path(path) not in _ENTRIES]
    directories = {}
    for parent in reversed(list_project_parents(root)):
        for name in _list_modules(parent):
            if not importlib.machinery.PathFinder.find_spec(name, search_paths):
                directories[name] = parent
    return directories | dict.fromkeys(_list_modules(root), root)


def _list_modules(directory: Path) -> set[str]:
    names = {file.stem for file in directory.glob("*.py")}
    for name in {file.parent.name for file in directory.glob("*/*.py")} - names:
        # A regular module anywhere on the path shadows a directory with no `__init__.py`.
        spec = importlib.machinery.PathFinder.find_spec(name) if name.isidentifier() else None
        if (directory / name / "__init__.py").is_file() or not (spec and spec.origin):
            names.add(name)
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _list_loaded_submodules(name: str) -> list[str]:
    return [
        module_name
        for module_name in list(sys.modules)
        if module_name == name or module_name.startswith(f"{name}.")
    ]


def _find_import_root(name: str) -> Path | None:
    """Return the directory from which the module `name` was imported, or `None` if it is installed."""
    for submodule in _list_loaded_submodules(name):
        if file := getattr(sys.modules[submodule], "__file__", None):
            path = Path(file)
            import_root = path.parents[submodule.count(".") + (path.stem == "__init__")].resolve()
            return (
                None
                if str(import_root).startswith(_INSTALL_DIRECTORIES) or "site-packages" in import_root.parts
                else import_root
            )
    return None


def _find_imported_modules(
    root: Path, directories: Mapping[str, Path], entries: Iterable[Path | str]
) -> tuple[set[str], set[str]]:
    """Return the modules in `directories` that `entries` import transitively, and the deferred ones."""
    names = set(directories)
    pending, visited = [(entry, False) for entry in entries], set()
    while pending:
        entry, is_deferred = step = pending.pop()
        if step in visited:
            continue
        visited.add(step)
        entry_name = entry.stem if isinstance(entry, Path) else entry
        directory = directories.get(entry_name, root)
        files = (
            [entry]
            if isinstance(entry, Path)
            else [directory / f"{entry_name}.py", *(directory / entry_name).rglob("*.py")]
        )
        for file in files:
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # The import reports these.
                for name, is_import_deferred in _iter_imports(ast.parse(file.read_bytes()), is_deferred):
                    imported_names = names - {entry_name} if name is None else names & {name or entry_name}
                    pending += [
                        (imported_name, is_import_deferred)
                        for imported_name in imported_names
                        if imported_name != entry_name or entry == entry_name
                    ]
    reached = {(entry, is_deferred) for entry, is_deferred in visited if isinstance(entry, str)}
    return {name for name, _ in reached}, {name for name, is_deferred in reached if is_deferred}


def _iter_imports(node: ast.AST, is_deferred: bool) -> Iterator[tuple[str | None, bool]]:
    """Yield each module name that `node` imports, and whether the import is inside a function.

    The name is empty for a relative import, and `None` for a computed one.
    """
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield "" if node.level else (node.module or "").partition(".")[0], is_deferred
    elif isinstance(node, ast.Call):
        function_name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if function_name in ("import_module", "__import__"):
            first_argument = node.args[0] if node.args else None
            yield (
                str(first_argument.value).partition(".")[0]
                if isinstance(first_argument, ast.Constant)
                else None,
                is_deferred,
            )
    is_deferred |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    for child in ast.iter_child_nodes(node):
        yield from _iter_imports(child, is_deferred)
