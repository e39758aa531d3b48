"""Let a project's own code import the modules in the parents of its directory, as `evals/` does `app/`."""

import stat
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType


def list_project_parents(root: Path) -> list[Path]:
    """Return the parents of `root`, nearest first, up to its repository or else the working directory."""
    project = next((path for path in (root, *root.parents) if (path / ".git").exists()), Path.cwd())
    # The sticky bit marks a shared directory such as /tmp, in which any user can create a module.
    return [
        path
        for path in root.parents
        if path.is_relative_to(project) and not path.stat().st_mode & stat.S_ISVTX
    ]


class ParentFinder:
    """The last finder on `sys.meta_path`.

    With the parents on `sys.path`, a directory such as `docker/` would satisfy a library's optional import.
    """

    def __init__(self) -> None:
        self._directories: dict[str, Path] = {}
        self._entry_names: frozenset[str] = frozenset()

    def activate(self, directories: Mapping[str, Path], entry_names: frozenset[str]) -> None:
        """Find each module in its entry of `directories`. The suite itself imports `entry_names`."""
        self._directories.update(directories)
        self._entry_names = entry_names
        if directories and self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        directory = self._directories.get(name)
        if directory is None or not (name in self._entry_names or _is_imported_by_code_in(directory)):
            return None
        spec = PathFinder.find_spec(name, [str(directory)])
        if spec and spec.origin is None:
            # A namespace package would recompute its locations from `sys.path`.
            spec.submodule_search_locations = [str(directory / name)]
        return spec


def _is_imported_by_code_in(directory: Path) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_name == "find_spec" or str(frame.f_globals.get("__name__")).startswith("importlib")
    ):
        frame = frame.f_back
    file = Path(frame.f_code.co_filename if frame else "")
    return file.is_relative_to(directory) and "site-packages" not in file.parts
