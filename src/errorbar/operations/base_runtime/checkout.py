"""Create the temporary checkout of the merge base, with the ignored files that the app needs."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from msgspec import Struct

from errorbar.processes import reaper
from errorbar.processes.cleanup import remove_directory
lazy from errorbar.store.git_repository import GitRepository, TreeEntry

PACKAGE_DIRECTORY = Path(__file__).parents[2]
"""The directory of errorbar itself, which both sides share."""
_DIRECTORY_PREFIX, _LOCKED_MARKER = "errorbar-base-", "locked"
_TOOL_STATE_NAMES = re.compile(
    r"\.errorbar|\.git|__pycache__|\.\w+_cache|\.(tox|nox|hypothesis|idea|vscode|DS_Store|coverage|husky)"
    r"|\.ipynb_checkpoints|\.nyc_output|htmlcov|lcov-report|.*\.(pyc|egg-info|tsbuildinfo)"
)
_OUTPUT_NAMES = re.compile(
    r".*\.log(\.\d+)?|(junit.*|coverage)\.xml|report\.html|lcov\.info"
    r"|(.*cache[\w-]*|\.langchain)\.(db|sqlite3?)(-wal|-shm|-journal)?"
)
_BUILD_DIRECTORIES = frozenset({"build", "dist", "target", "out", ".next"})
_MAX_BUILD_FILES, _MAX_BUILD_BYTES = 5000, 256 * 2**20
SOURCE_SUFFIXES = (
    *(".py", ".pyx", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".tsx", ".sh", ".rb", ".php"),
    *(".go", ".rs", ".java", ".kt", ".cs", ".swift", ".c", ".cc", ".cpp", ".h"),
)
CODE_SUFFIXES = (
    *SOURCE_SUFFIXES,
    *(".so", ".dylib", ".node", ".wasm", ".class", ".jar", ".dll", ".whl"),
)
# Prompts and data are text for the model, so a path in them is not rewritten.
_TEXT_SUFFIXES = (".md", ".txt", ".rst", ".csv", ".tsv", ".jsonl", ".j2", ".jinja")


class TreeMapping(Struct, frozen=True):
    """Maps absolute paths in head's tree to the base's."""

    head_root: Path
    base_root: Path
    shared_directories: tuple[Path, ...]
    """The directories in head's tree that are not head's system, such as a virtual environment."""

    def get_head_spellings(self) -> list[str]:
        """Return `head_root`, and its path through a symbolic link if the shell entered it that way."""
        shell_path = Path(os.environ.get("PWD", "/"))
        aliases = [path for path in (shell_path, *shell_path.parents) if path.resolve() == self.head_root]
        return sorted({str(path) for path in (self.head_root, *aliases)}, key=len, reverse=True)

    def map_path(self, path: Path) -> Path:
        return self.base_root / path.relative_to(self.head_root)

    def map_text(self, text: str) -> str:
        """Return `text` with each path of an existing file or directory in head's tree mapped to the base."""

        def map_match(match: re.Match[str]) -> str:
            path = Path(f"{self.head_root}{match[1]}")
            # With a root such as /app, the route /app/login is not a path.
            top_level = Path(*path.parts[: len(self.head_root.parts) + 1])
            is_path = len(self.head_root.parts) > 2 or top_level.exists() or self.map_path(top_level).exists()
            is_shared = any(map(path.is_relative_to, self.shared_directories))
            is_mapped = is_path and not (is_shared and not self.map_path(path).exists())
            return f"{self.base_root}{match[1]}" if is_mapped else match[0]

        roots = "|".join(map(re.escape, self.get_head_spellings()))
        return re.sub(rf"(?<![\w.~}}-])(?:{roots})((?:/[\w.@+-]+)*)(?![\w.-])", map_match, text)


class IgnoredPaths(Struct):
    """Head's ignored paths by kind, relative to the repository root."""

    files: list[str] = []
    directories: set[str] = set()
    """The directories that the app may expect to exist, as for its logs."""
    source_files: list[str] = []
    """The source code outside build directories that is not in `files`."""
    build_outputs: list[str] = []
    """The build directories and the compiled files that are not in `files`."""
    virtual_environments: list[str] = []
    node_modules: list[str] = []


@contextlib.contextmanager
def open_temporary_directory() -> Iterator[Path]:
    """Yield a directory that is removed on exit, by the reaper after a kill, or else by the next run."""
    _remove_abandoned_directories()
    with contextlib.ExitStack() as exit_stack:
        directory = tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX)
        exit_stack.enter_context(reaper.register_cleanup(directory))
        exit_stack.callback(remove_directory, directory)
        exit_stack.enter_context(_lock_directory(directory))
        Path(directory, _LOCKED_MARKER).touch()
        yield Path(directory).resolve()


@contextlib.contextmanager
def _lock_directory(directory: str | Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned_directories() -> None:
    for marker in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*/{_LOCKED_MARKER}"):
        with contextlib.suppress(OSError), _lock_directory(marker.parent):
            remove_directory(str(marker.parent))


def classify_ignored_paths(
    repository: GitRepository, suite_directory: Path, patterns: Sequence[str] | None
) -> IgnoredPaths:
    """Find the ignored files that match `patterns`, or by default those that are not code, logs or caches.

    Ignored code is usually built from head's sources.
    """
    ignored, root = IgnoredPaths(), repository.root
    full_patterns = [os.path.relpath(suite_directory / pattern, root) for pattern in patterns or ()]

    def is_selected(name: str) -> bool:
        if patterns is not None:
            return match_patterns(name, full_patterns)
        return _BUILD_DIRECTORIES.isdisjoint(name.split("/")[:-1]) and not is_code_file(root / name)

    listed, temporary_directory = repository.list_ignored_paths(), Path(tempfile.gettempdir()).resolve()
    # Git lists each child of a virtual environment that is ignored by its own .gitignore.
    environments = {name.removesuffix("/pyvenv.cfg") for name in listed if name.endswith("/pyvenv.cfg")}
    pending = [*environments, *(name for name in listed if name.rpartition("/")[0] not in environments)]
    while pending:
        path = root / (name := pending.pop())
        if (path / "pyvenv.cfg").is_file() or (path / "conda-meta").is_dir():
            ignored.virtual_environments.append(name)
        elif path.name == "node_modules":
            ignored.node_modules.append(name)
        elif any(map(_TOOL_STATE_NAMES.fullmatch, name.split("/"))) or path == temporary_directory:
            continue
        elif patterns is None and _OUTPUT_NAMES.fullmatch(path.name):
            ignored.directories.add(name.rpartition("/")[0])
        elif path.is_dir() and not path.is_symlink():
            if patterns is None and path.name in _BUILD_DIRECTORIES:
                ignored.build_outputs.append(name)
            elif patterns is not None or not (path / ".git").exists():
                if patterns is None:
                    ignored.directories.add(name)
                with contextlib.suppress(PermissionError):
                    pending += [f"{name}/{child.name}" for child in path.iterdir()]
        elif (path.is_symlink() or (path.is_file() and os.access(path, os.R_OK))) and is_selected(name):
            ignored.files.append(name)
            ignored.directories.add(name.rpartition("/")[0])
        elif path.suffix in SOURCE_SUFFIXES and os.access(path, os.R_OK):
            ignored.source_files.append(name)
        elif patterns is None and path.is_file():
            ignored.build_outputs.append(name)
    ignored.directories.discard("")
    return ignored


def list_used_build_files(repository: GitRepository, commit: str, ignored: IgnoredPaths) -> list[str]:
    """Return the files of the build outputs that the base names, except those of a very large directory.

    Without them, a base that has a fallback for a missing file would be worse than it really is.
    """
    names = []
    for name in ignored.build_outputs:
        path = repository.root / name
        if not repository.mentions_word(commit, path.name.partition(".")[0] or path.name):
            continue
        descendants = (item for item in path.rglob("*") if item.is_file())
        files = list(islice(descendants, _MAX_BUILD_FILES + 1)) if path.is_dir() else [path]
        if len(files) <= _MAX_BUILD_FILES and sum(file.stat().st_size for file in files) <= _MAX_BUILD_BYTES:
            names += [str(file.relative_to(repository.root)) for file in files if os.access(file, os.R_OK)]
    return names


def match_patterns(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a glob in `patterns` matches the file `name` or one of its directories."""
    path = PurePosixPath(name)
    return any(part.full_match(pattern) for pattern in patterns for part in (path, *path.parents))


def is_code_file(path: Path) -> bool:
    if path.suffix in CODE_SUFFIXES:
        return True
    if not (path.is_file() and os.access(path, os.X_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"))


def create_tree_mapping(root: Path, directory: Path, ignored: IgnoredPaths) -> TreeMapping:
    candidates = [
        *(root / name for name in ignored.virtual_environments),
        *map(Path, (sys.prefix, sys.base_prefix, tempfile.gettempdir())),
        PACKAGE_DIRECTORY,
    ]
    resolved = {path.resolve() for path in candidates} | {root / name for name in ignored.node_modules}
    # The checkout has the name of the repository's directory, which an app may use as a package name.
    return TreeMapping(
        root,
        directory / "tree" / root.name,
        tuple(sorted(path for path in resolved if root in path.parents)),
    )


def complete_checkout(
    mapping: TreeMapping, entries: dict[str, TreeEntry], ignored: IgnoredPaths, suite_name: str
) -> list[str]:
    """Copy the `ignored` files to the base, and redirect its references to head's tree. Return the copies."""
    copied_names = []
    for name in ignored.files:
        target = mapping.base_root / name
        if not os.path.lexists(target) and _create_directory(target.parent, mapping):
            shutil.copy2(mapping.head_root / name, target, follow_symlinks=False)
            copied_names.append(name)
    for name in ignored.directories:
        _create_directory(mapping.base_root / name, mapping)
    for name in [*copied_names, *(name for name, entry in entries.items() if entry.mode == "120000")]:
        _redirect_symlink(name, mapping)
    referring_names = GitRepository(mapping.base_root).find_files_containing(mapping.get_head_spellings())
    for name in {*referring_names, *(name for name in copied_names if ".env" in Path(name).name)}:
        path = mapping.base_root / name
        if name != suite_name and path.suffix not in _TEXT_SUFFIXES and not path.is_symlink():
            text = os.fsdecode(path.read_bytes())
            if (mapped := mapping.map_text(text)) != text:
                path.chmod(path.stat().st_mode | 0o200)
                path.write_bytes(os.fsencode(mapped))
    return copied_names


def _create_directory(path: Path, mapping: TreeMapping) -> bool:
    """Create the directory `path`. Return false if the base has a file or an outside link there."""
    if not path.resolve().is_relative_to(mapping.base_root):
        return False
    with contextlib.suppress(FileExistsError, NotADirectoryError):
        path.mkdir(parents=True, exist_ok=True)
    return path.is_dir()


def _redirect_symlink(name: str, mapping: TreeMapping) -> None:
    link = mapping.base_root / name
    if link.is_symlink():
        target = Path(os.path.normpath((mapping.head_root / name).parent / link.readlink()))
        if not target.is_relative_to(mapping.head_root):
            target = target.resolve()
        link.unlink()
        link.symlink_to(mapping.map_path(target) if target.is_relative_to(mapping.head_root) else target)


def link_node_modules(name: str, mapping: TreeMapping) -> None:
    """Link each package in head's directory `name` into the base. A workspace's link leads to the base's."""
    target = mapping.base_root / name
    if os.path.lexists(target) or not _create_directory(target.parent, mapping):
        return
    target.mkdir()
    for child in (mapping.head_root / name).iterdir():
        if child.is_symlink():
            (target / child.name).symlink_to(child.readlink())
            _redirect_symlink(f"{name}/{child.name}", mapping)
        elif child.is_dir() and (child.name.startswith("@") or child.name == ".bin"):
            link_node_modules(f"{name}/{child.name}", mapping)
        elif child.name != ".cache":
            (target / child.name).symlink_to(child)
    # A package manager may install a copy of a local package, which has head's code.
    for package, directory in _read_local_dependencies(target.with_name("package.json")).items():
        link = target / package
        if link.is_symlink() and directory.is_dir() and directory.is_relative_to(mapping.base_root):
            link.unlink()
            link.symlink_to(directory)


def _read_local_dependencies(manifest_path: Path) -> dict[str, Path]:
    """Return the directory of each `file:` dependency in the package.json at `manifest_path`."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        manifest = json.loads(manifest_path.read_bytes())
        versions = manifest.get("devDependencies", {}) | manifest.get("dependencies", {})
        return {
            package: (manifest_path.parent / version.removeprefix("file:")).resolve()
            for package, version in versions.items()
            if version.startswith("file:") and re.fullmatch(r"(@[\w.-]+/)?\w[\w.-]*", package)
        }
    return {}
