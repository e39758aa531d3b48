"""Build the environment variables and the Python environments that the base runs in.

Each Python environment gets an overlay: a virtual environment that imports the original's packages and
loads the import guard. A setup command installs into the overlay, so the original does not change.
"""

import contextlib
import importlib.metadata
import json
import marshal
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from errorbar.operations.base_runtime import import_guard
from errorbar.operations.base_runtime.checkout import PACKAGE_DIRECTORY, TreeMapping
from errorbar.processes.cleanup import remove_directory
from errorbar.store.git_repository import remove_repository_variables

_GUARD_MODULE = "errorbar_import_guard"
_SOURCE_DIRECTORIES = ("src", ".", "lib", "python")
_MAX_SCRIPT_BYTES = 2**16
# Version 2 of `marshal` is readable by every interpreter that the app may use.
_MARSHAL_VERSION = 2


class Overlay(Struct, frozen=True):
    """The virtual environment at `prefix`, which extends the environment at `original_prefix`."""

    original_prefix: Path
    prefix: Path
    site_directories: tuple[Path, ...]


class BaseEnvironment:
    """The overlays, the guard and the environment variables of the base."""

    def __init__(
        self,
        directory: Path,
        mapping: TreeMapping,
        virtual_environments: Sequence[str],
        head_variables: Mapping[str, str],
    ) -> None:
        """`virtual_environments` are those in head's tree. Nothing is written before `create`."""
        self._directory, self._mapping = directory, mapping
        self.guard_directory = directory / "guard"
        self.violations_path = directory / "violations"
        self._head_variables = remove_repository_variables(head_variables)
        current_prefix = Path(sys.prefix).resolve()
        prefixes = [
            current_prefix,
            *(mapping.head_root / name for name in virtual_environments),
            *(Path(entry).resolve().parent for entry in os.get_exec_path(self._head_variables)),
        ]
        self._overlays: dict[Path, Overlay] = {}
        for index, prefix in enumerate(prefixes):
            is_current = prefix.resolve() == current_prefix
            if prefix in self._overlays or not (is_current or (prefix / "pyvenv.cfg").is_file()):
                continue
            sites = list(prefix.resolve().glob("lib/*/site-packages"))
            if is_current:
                sites = [Path(path) for path in site.getsitepackages() if Path(path).is_dir()]
            is_in_tree = mapping.head_root in prefix.parents
            overlay_prefix = mapping.map_path(prefix) if is_in_tree else directory / f"python{index}"
            self._overlays[prefix] = Overlay(prefix, overlay_prefix, tuple(sites))
        self.python = self._overlays[current_prefix].prefix / "bin/python"

    def list_installed_packages(self) -> list[str]:
        """Return the name and version of each package that was not installed from a local path."""
        return sorted({path.name for path in self._iter_distributions() if not _read_local_source(path)})

    def _iter_distributions(self) -> Iterator[Path]:
        for overlay in self._overlays.values():
            for directory in overlay.site_directories:
                yield from directory.glob("*.dist-info")

    def create(self) -> None:
        self.guard_directory.mkdir()
        (self._directory / "tmp").mkdir()
        shutil.copy(import_guard.__file__, self.guard_directory / f"{_GUARD_MODULE}.py")
        (self.guard_directory / "sitecustomize.py").write_text(
            f"import {_GUARD_MODULE} as guard\nguard.install_guard()\nguard.run_shadowed_sitecustomize()\n"
        )
        package_directories, fallback_directories = self._find_project_packages()
        config = {
            "head_root": str(self._mapping.head_root),
            "base_root": str(self._mapping.base_root),
            "shared_directories": list(map(str, self._mapping.shared_directories)),
            "violations_path": str(self.violations_path),
            "package_directories": package_directories | {"errorbar": [str(PACKAGE_DIRECTORY.parent)]},
            "fallback_directories": fallback_directories,
        }
        (self.guard_directory / import_guard.CONFIG_NAME).write_bytes(marshal.dumps(config, _MARSHAL_VERSION))
        for overlay in self._overlays.values():
            _create_overlay(overlay)
        self.link_overlays()

    def link_overlays(self) -> None:
        """Make each overlay load its original's packages and the guard. A setup command may undo that."""
        for overlay in self._overlays.values():
            statements = [
                "import site, sys",
                *(f"site.addsitedir({str(path)!a})" for path in overlay.site_directories),
                f"sys.path.append({str(self.guard_directory)!a})",
                f"__import__({_GUARD_MODULE!r}).install_guard()",
            ]
            for directory in overlay.prefix.glob("lib/*/site-packages"):
                (directory / "zz_errorbar_base.pth").write_text("; ".join(statements) + "\n")

    def _find_project_packages(self) -> tuple[dict[str, list[str]], list[str]]:
        """Return the base's directories for each installed copy of head's code, and for each project."""
        mapping, by_package, fallbacks = self._mapping, dict[str, list[str]](), list[str]()
        for path in self._iter_distributions():
            if (local_source := _read_local_source(path)) is None or path.name.startswith("errorbar-"):
                continue
            source, is_editable = local_source
            ancestors = [part for part in (source, *source.parents) if part.is_relative_to(mapping.head_root)]
            head_directories = [
                project / name for project in ancestors or [mapping.head_root] for name in _SOURCE_DIRECTORIES
            ]
            directories = [str(mapping.map_path(directory)) for directory in head_directories]
            is_project = bool(ancestors) and source.is_dir()
            if is_project:
                fallbacks += directories[: len(_SOURCE_DIRECTORIES)]
            for module in () if is_editable else _list_modules(path):
                *parents, _ = parts = module.split(".")
                candidates = [directory.joinpath(*parts) for directory in head_directories]
                # A wheel is head's code only if the repository has its source.
                if is_project or any(
                    (item / "__init__.py").is_file() or item.with_suffix(".py").is_file()
                    for item in candidates
                ):
                    by_package[module] = [str(Path(directory, *parents)) for directory in directories]
        return by_package, fallbacks

    def build_variables(self) -> dict[str, str]:
        """Return head's environment variables, with each path into head's tree mapped to the base."""
        variables = {name: self._mapping.map_text(value) for name, value in self._head_variables.items()}
        search_path = []
        for entry in os.get_exec_path(self._head_variables):
            path = Path(entry).resolve()
            if path.name == "bin" and (overlay := self._overlays.get(path.parent)):
                search_path += [str(overlay.prefix / "bin"), entry]
            else:
                search_path.append(self._mapping.map_text(entry))
        for name in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"):
            if (value := self._head_variables.get(name)) and Path(value).resolve() in self._overlays:
                variables[name] = str(self._overlays[Path(value).resolve()].prefix)
        python_path = filter(None, [str(self.guard_directory), variables.get("PYTHONPATH")])
        return variables | {
            "PATH": os.pathsep.join(search_path),
            "PYTHONPATH": os.pathsep.join(python_path),
            "TMPDIR": str(self._directory / "tmp"),
        }

    def redirect_installers(self, variables: dict[str, str]) -> dict[str, str]:
        """Return `variables` in which `python`, pip and uv use an overlay, even with no active venv."""
        python = Path(shutil.which("python3", path=variables["PATH"]) or self.python)
        if not any(python.is_relative_to(overlay.prefix) for overlay in self._overlays.values()):
            python = self.python
        prefix = str(python.parents[1])
        return variables | {
            "PATH": f"{python.parent}{os.pathsep}{variables['PATH']}",
            "PIP_PYTHON": str(python),
            "VIRTUAL_ENV": prefix,
            "UV_PROJECT_ENVIRONMENT": prefix,
            "UV_SYSTEM_PYTHON": "0",
        }

    def get_overlay_prefixes(self) -> dict[str, str]:
        return {str(overlay.original_prefix): str(overlay.prefix) for overlay in self._overlays.values()}


def _read_local_source(distribution: Path) -> tuple[Path, bool] | None:
    """Return the local path that `distribution` was installed from, and whether the install is editable."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        record = json.loads((distribution / "direct_url.json").read_bytes())
        if (url := urlsplit(record["url"])).scheme == "file":
            source = Path(unquote(url.path), record.get("subdirectory", "")).resolve()
            return source, bool(record.get("dir_info", {}).get("editable"))
    return None


def _list_modules(distribution: Path) -> set[str]:
    """Return the outermost regular packages and modules of `distribution`, inside any namespace package."""
    files = importlib.metadata.PathDistribution(distribution).files or []
    packages = {file.parent for file in files if file.name == "__init__.py"}
    modules = set()
    for file in files:
        if file.suffix in (".py", ".so") and all(part.isidentifier() for part in file.parent.parts):
            module = file.with_name(file.name.partition(".")[0])
            modules.add(
                ".".join(next((part for part in reversed(file.parents) if part in packages), module).parts)
            )
    return modules


def _create_overlay(overlay: Overlay) -> None:
    original, bin_directory = overlay.original_prefix.resolve(), overlay.prefix / "bin"
    remove_directory(str(overlay.prefix))  # The base may have a committed virtual environment here.
    bin_directory.mkdir(parents=True)
    (overlay.prefix / ".gitignore").write_text("*\n")
    is_virtual = (original / "pyvenv.cfg").is_file()
    if is_virtual:
        shutil.copy(original / "pyvenv.cfg", overlay.prefix)
        interpreter, versions = original / "bin/python", [path.name for path in original.glob("lib/python*")]
    else:
        interpreter = Path(sys.executable).resolve()
        versions = [Path(sysconfig.get_path("purelib", "venv")).parent.name]
        (overlay.prefix / "pyvenv.cfg").write_text(
            f"home = {interpreter.parent}\ninclude-system-site-packages = true\n"
        )
    for version in versions:
        (overlay.prefix / "lib" / version / "site-packages").mkdir(parents=True)
    for name in {"python", "python3", *versions}:
        (bin_directory / name).symlink_to(interpreter.resolve())
    for script in (original / "bin").glob("*"):
        if os.path.lexists(target := bin_directory / script.name):
            continue
        if content := _retarget_script(script, original, overlay.prefix):
            target.write_bytes(content)
            shutil.copymode(script, target)
        elif is_virtual:
            target.symlink_to(script)


def _retarget_script(script: Path, original_prefix: Path, prefix: Path) -> bytes | None:
    """Return a console or activation script for the environment at `prefix`, or `None` for another file."""
    try:
        content = script.read_bytes() if script.stat().st_size < _MAX_SCRIPT_BYTES else b""
    except OSError:
        return None
    suffix = "" if script.name.startswith("activate") else "/bin/python"
    old, new = os.fsencode(f"{original_prefix}{suffix}"), os.fsencode(f"{prefix}{suffix}")
    return content.replace(old, new) if old in content and content.startswith(b"#") else None
