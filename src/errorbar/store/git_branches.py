"""Read which branches a checkout has, to suggest commands that work in it."""

from pathlib import Path

from errorbar.store.git_metadata import run_git

_CONVENTIONAL_NAMES = ("main", "master", "trunk")


def find_current_branch(directory: Path) -> str | None:
    """Return the checked-out branch, even if it has no commit, or `None` if HEAD is detached."""
    return _read_symbolic_ref(directory, "HEAD", "refs/heads/")


def find_default_branch(directory: Path) -> str | None:
    """Return the default branch of `origin`, or else a local branch with a conventional name."""
    if name := _read_symbolic_ref(directory, "refs/remotes/origin/HEAD", "refs/remotes/origin/"):
        return name
    for name in _CONVENTIONAL_NAMES:
        if run_git(directory, "show-ref", "--verify", f"refs/heads/{name}"):
            return name
    return None


def _read_symbolic_ref(directory: Path, ref: str, prefix: str) -> str | None:
    return (run_git(directory, "symbolic-ref", "--quiet", ref) or "").strip().removeprefix(prefix) or None
