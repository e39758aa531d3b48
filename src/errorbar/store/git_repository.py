"""Find a merge base, list the files of a commit or the working tree, and export a commit.

Nothing here writes to the repository or contacts a remote.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from errorbar.errors import InputError
from errorbar.records.digest import compute_digest
from errorbar.store.git_branches import find_default_branch

_SUBMODULE_MODE, _SYMLINK_MODE = "160000", "120000"
_HASH_BATCH_SIZE = 500
_MAX_LFS_POINTER_BYTES = 1024
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s")
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_FETCH_HINT = "Run 'git fetch --unshallow', or set 'fetch-depth: 0' on actions/checkout."


class TreeEntry(NamedTuple):
    mode: str
    object_id: str


def remove_repository_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` without the variables that bind git to one repository, as it sets them for a hook."""
    return {name: value for name, value in environ.items() if name not in _REPOSITORY_VARIABLES}


class GitRepository:
    """The git repository whose working tree is `root`."""

    def __init__(self, root: Path, git_directory: Path | None = None) -> None:
        """`git_directory` is given for a submodule that has no working tree."""
        self.root, self._git_directory = root, git_directory

    @classmethod
    def find(cls, directory: Path) -> Self:
        try:
            return cls(Path(cls(directory)._run("rev-parse", "--show-toplevel").removesuffix("\n")).resolve())
        except InputError as error:
            raise InputError(f"{directory} is not in a usable git repository: {error}") from None

    def find_merge_base(self, ref: str) -> str:
        """Return the merge base of HEAD and `ref`, or of `origin/REF` if there is no such local ref."""
        commit = self._resolve_commit(ref) or self._resolve_commit(f"origin/{ref}")
        if commit and (merge_base := self._run("merge-base", "HEAD", commit, accepted_codes=(0, 1)).strip()):
            return merge_base
        if self._resolve_commit("HEAD") is None:
            raise InputError("the repository has no commit yet. Commit the suite and the system first.")
        is_shallow = self._run("rev-parse", "--is-shallow-repository").strip() == "true"
        hint = f" The clone is shallow. {_FETCH_HINT}" if is_shallow else ""
        if commit is None:
            if (default_branch := find_default_branch(self.root)) not in (None, ref):
                hint += f" The default branch is {default_branch!r}."
            raise InputError(f"git has no branch, tag or commit {ref!r}. Check the name, or fetch it.{hint}")
        raise InputError(f"HEAD and {ref!r} have no common ancestor in this clone.{hint}")

    def mentions_word(self, commit: str, word: str) -> bool:
        """Return whether a text file of `commit`, other than a .gitignore, contains the whole `word`."""
        arguments = ("grep", "-lzIwF", "-e", word, commit, "--", ":(exclude)*.gitignore")
        return bool(self._list(*arguments, accepted_codes=(0, 1)))

    def _resolve_commit(self, ref: str) -> str | None:
        arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        return self._run(*arguments, accepted_codes=(0, 1, 128)).strip() or None

    def export_commit(self, commit: str, destination: Path) -> dict[str, TreeEntry]:
        """Check out `commit` and its submodules at `destination`, and return its files by relative path.

        `destination` becomes a repository of its own that borrows this one's objects.
        """
        destination.mkdir(parents=True, exist_ok=True)
        queries = ("--show-object-format", "--git-path", "objects", "--git-path", "shallow")
        object_format, objects, shallow = self._run("rev-parse", *queries).splitlines()
        GitRepository(destination)._run("init", "--quiet", "--template=", f"--object-format={object_format}")
        git_directory = destination / ".git"
        (git_directory / "objects/info/alternates").write_bytes(os.fsencode(self._get_cwd() / objects))
        if (self._get_cwd() / shallow).is_file():
            shutil.copy(self._get_cwd() / shallow, git_directory)
        # The source repository does the checkout, because its configuration defines the filters.
        self._run(
            *("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"),
            *("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}"),
            f"--work-tree={destination}",
            *("read-tree", "--reset", "-u", "--no-recurse-submodules", commit),
            index_path=git_directory / "index",
        )
        GitRepository(destination)._run("update-ref", "--no-deref", "HEAD", commit)
        entries: dict[str, TreeEntry] = {}
        for line in self._list("ls-tree", "-rz", "--full-tree", commit):
            metadata, _, name = line.partition("\t")
            mode, _, object_id = metadata.split()
            if mode == _SUBMODULE_MODE and (submodule := self._find_submodule(name, object_id, destination)):
                entries |= _add_prefix(name, submodule.export_commit(object_id, destination / name))
            else:
                entries[name] = TreeEntry(mode, object_id)
        if any(name.endswith(".gitattributes") for name in entries):
            self._replace_lfs_pointers(commit, destination)
        return entries

    def _replace_lfs_pointers(self, commit: str, destination: Path) -> None:
        """Give each Git LFS file in `destination` its content, unless it is a pointer in this tree too."""
        names = GitRepository(destination)._list("ls-files", "-z", "--", ":(attr:filter=lfs)")
        common_directory = self._get_cwd() / self._run("rev-parse", "--git-common-dir").rstrip("\n")
        storage = common_directory / self._run("config", "--default=lfs", "lfs.storage").rstrip("\n")
        for name in names:
            if (oid := _read_lfs_oid(destination / name)) is None:
                continue
            if (source := storage / "objects" / oid[:2] / oid[2:4] / oid).is_file():
                shutil.copyfile(source, destination / name)
            elif _read_lfs_oid(self.root / name) is None:
                raise InputError(
                    f"this clone lacks the base's version of the Git LFS file {name}. "
                    f"Run 'git lfs fetch origin {commit}'."
                )

    def _find_submodule(self, path: str, commit: str, destination: Path) -> GitRepository | None:
        """Return the repository with `commit` of the submodule at `path`, or `None` if not initialized."""
        if (self.root / path / ".git").exists():
            submodule = GitRepository(self.root / path)
        elif (self.root / path).is_dir() and not any((self.root / path).iterdir()):
            return None
        else:
            # Git keeps the repository of a submodule that head has moved or removed.
            settings = self._list(
                *("config", "-z", "--file", str(destination / ".gitmodules"), "--get-regexp", r"\.path$"),
                accepted_codes=(0, 1),
            )
            keys = {value: key for key, _, value in (line.partition("\n") for line in settings)}
            name = keys.get(path, path).removeprefix("submodule.").removesuffix(".path")
            directory = self._get_cwd() / self._run("rev-parse", "--git-path", f"modules/{name}").rstrip("\n")
            submodule = GitRepository(self.root / path, directory)
            if not directory.is_dir():
                raise InputError(f"the base needs the submodule {path}, which this clone does not have.")
        if submodule._resolve_commit(commit) is None:
            raise InputError(
                f"the base needs commit {commit[:12]} of the submodule {path}. "
                f"Run 'git -C {path} fetch origin {commit}'."
            )
        return submodule

    def list_working_tree(self) -> dict[str, TreeEntry]:
        """Return the files that a commit would have after `git add --all`, with those of submodules."""
        entries = {}
        changed_names = set(self._list("ls-files", "-z", "--modified", "--others", "--exclude-standard"))
        for line in self._list("ls-files", "-z", "--stage", "-v"):
            metadata, _, name = line.partition("\t")
            tag, mode, object_id, _ = metadata.split()
            entries[name] = TreeEntry(mode, object_id)
            # Git does not report edits to a file that is marked assume-unchanged or skip-worktree.
            if mode == _SUBMODULE_MODE or (tag != "H" and os.path.lexists(self.root / name)):
                changed_names.add(name)
        trusts_mode = self._run("config", "--type=bool", "--default=true", "core.fileMode").strip() == "true"
        modes = {}
        for name in sorted(name.removesuffix("/") for name in changed_names):
            path, staged = self.root / name, entries.pop(name, None)
            if path.is_symlink():
                object_id = self._run("hash-object", "--stdin", stdin=os.fsencode(path.readlink())).strip()
                entries[name] = TreeEntry(_SYMLINK_MODE, object_id)
            elif path.is_file() and trusts_mode:
                modes[name] = "100755" if path.stat().st_mode & 0o100 else "100644"
            elif path.is_file():
                modes[name] = staged.mode if staged else "100644"
            elif staged and staged.mode == _SUBMODULE_MODE and path.is_dir():
                if (path / ".git").exists():
                    entries |= _add_prefix(name, GitRepository(path).list_working_tree())
                else:
                    entries[name] = staged
        names = list(modes)
        for start in range(0, len(names), _HASH_BATCH_SIZE):
            batch = names[start : start + _HASH_BATCH_SIZE]
            for name, object_id in zip(batch, self._run("hash-object", "--", *batch).split(), strict=True):
                entries[name] = TreeEntry(modes[name], object_id)
        return entries

    def find_previous_name(self, commit: str, name: str) -> str | None:
        """Return the path in `commit` of the tracked file `name`, if git detects that it was renamed."""
        fields = self._list("diff", "-z", "--name-status", "--find-renames", "--diff-filter=R", commit, "--")
        return dict(zip(fields[2::3], fields[1::3], strict=True)).get(name)

    def list_deleted_files(self, commit: str, pathspecs: Sequence[str]) -> list[str]:
        """Return the files in `commit` that match `pathspecs` and that the working tree lacks."""
        return self._list(
            "diff", "-z", "--name-only", "--no-renames", "--diff-filter=D", commit, "--", *pathspecs
        )

    def read_file(self, commit: str, name: str) -> bytes:
        """Return the content of the file `name` in `commit`, which is empty if there is no such file."""
        return os.fsencode(self._run("cat-file", "blob", f"{commit}:{name}", accepted_codes=(0, 128)))

    def read_change_times(self, commit: str) -> tuple[int, dict[str, int]]:
        """Return the Unix time of `commit`, and that of the first later commit that changes each file."""
        log = ("log", "--no-show-signature", "-z")
        first_times_s: dict[str, int] = {}
        time_s = 0
        for field in self._list(*log, "--no-renames", "--name-only", "--format=/%at", f"{commit}..HEAD"):
            if field.startswith("/"):
                time_s = int(field[1:])
            else:
                name = field.removeprefix("\n")
                first_times_s[name] = min(time_s, first_times_s.get(name, time_s))
        return int(self._list(*log, "-1", "--format=%ct", commit)[0]), first_times_s

    def digest_changes(self, commit: str) -> dict[str, str]:
        """Return a digest of the working tree's change to each file of `commit`, and of each new file.

        It covers only the added and removed lines, so a rebase or a merge of other edits preserves it.
        """
        diff = ("diff", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color", "--submodule=short")
        names = self._list(*diff, "--name-only", "-z", commit, "--")
        names += self.list_untracked_files()
        modified_names = set(self._list(*diff, "--name-only", "-z", "--diff-filter=M", commit, "--"))
        entries, digests = self.list_working_tree(), {}
        for name in names:
            lines = []
            if name in modified_names:
                options = ("-U0", "--diff-algorithm=myers", commit, "--", f":(literal){name}")
                hunks = self._run(*diff, *options).partition("\n@@")[2]
                lines = [line for line in hunks.split("\n") if line.startswith(("+", "-"))]
            digests[name] = compute_digest(ascii(lines or entries.get(name)).encode())
        return digests

    def list_untracked_files(self) -> list[str]:
        return self._list("ls-files", "-z", "--others", "--exclude-standard")

    def list_ignored_paths(self) -> list[str]:
        """Return the ignored files, with one entry for a directory that is ignored as a whole."""
        lines = self._list("status", "--porcelain", "-z", "--no-renames", "--ignored=matching", "-unormal")
        return [line[3:].removesuffix("/") for line in lines if line.startswith("!!")]

    def find_files_containing(self, texts: Iterable[str], pathspecs: Sequence[str] = ()) -> list[str]:
        """Return the text files that contain any of `texts`, among those that are not ignored."""
        patterns = [argument for text in texts for argument in ("-e", text)]
        return self._list("grep", "--untracked", "-lIFz", *patterns, "--", *pathspecs, accepted_codes=(0, 1))

    def _get_cwd(self) -> Path:
        return self._git_directory or self.root

    def _list(self, *arguments: str, accepted_codes: Sequence[int] = (0,)) -> list[str]:
        return self._run(*arguments, accepted_codes=accepted_codes).split("\0")[:-1]

    def _run(
        self,
        *arguments: str,
        accepted_codes: Sequence[int] = (0,),
        stdin: bytes = b"",
        index_path: Path | None = None,
    ) -> str:
        env = remove_repository_variables(os.environ)
        if index_path:
            # The LFS filter would download a missing file.
            env |= {"GIT_INDEX_FILE": str(index_path), "GIT_LFS_SKIP_SMUDGE": "1"}
        if self._git_directory:
            env |= {"GIT_DIR": str(self._git_directory), "GIT_WORK_TREE": str(self._git_directory)}
        command = ["git", "--no-optional-locks", *arguments]
        try:
            process = subprocess.run(command, cwd=self._get_cwd(), env=env, input=stdin, capture_output=True)
        except OSError as error:
            raise InputError(f"cannot run git: {error.strerror}.") from None
        if process.returncode not in accepted_codes:
            raise InputError(f"git failed: {process.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(process.stdout)


def _read_lfs_oid(path: Path) -> str | None:
    """Return the object id in the file at `path`, if that is a Git LFS pointer."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size >= _MAX_LFS_POINTER_BYTES:
        return None
    match = _LFS_POINTER.match(path.read_bytes())
    return match[1].decode() if match else None


def _add_prefix(directory: str, entries: Mapping[str, TreeEntry]) -> dict[str, TreeEntry]:
    return {f"{directory}/{name}": entry for name, entry in entries.items()}
