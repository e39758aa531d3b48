"""Fetch the commits that `git:REF` needs in a checkout that may be shallow or have a single branch."""

import base64
import os
import re
import subprocess
from pathlib import Path

_FETCH_DEPTH_FLAGS = ("--deepen=20", "--deepen=500", "--unshallow")
_COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_GIT_TIMEOUT_S = 600


class FetchError(Exception):
    """`git fetch` failed. The message is its stderr."""


def query_git(*arguments: str) -> str | None:
    """Return the output of a git command, or `None` if it fails."""
    result = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace")
    return None if result.returncode else result.stdout.strip()


def resolve_commit(ref: str) -> str | None:
    return query_git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def fetch_base_ref(ref: str, token: str) -> str:
    """Fetch `ref` and its merge base with HEAD, and return the local name of `ref`."""
    name = re.split(r"[~^]", ref)[0]
    if name == "HEAD" or _COMMIT_PATTERN.fullmatch(name):
        if not _has_merge_base(ref):
            _fetch_to_merge_base(ref, resolve_commit(name) or name, token)
        return ref
    branch = name.removeprefix("refs/remotes/").removeprefix("origin/").removeprefix("refs/heads/")
    tag = name.removeprefix("refs/tags/")
    candidates = [
        (f"origin/{branch}{ref.removeprefix(name)}", f"+refs/heads/{branch}:refs/remotes/origin/{branch}"),
        (ref, f"+refs/tags/{tag}:refs/tags/{tag}"),
    ]
    errors = []
    # A branch is fetched even if it exists, because a reused workspace can have a stale one.
    for local_ref, refspec in candidates:
        try:
            _fetch_to_merge_base(local_ref, refspec, token)
        except FetchError as error:
            errors.append(error)
        else:
            return local_ref
    for local_ref, _ in candidates:
        if _has_merge_base(local_ref):
            return local_ref
    raise errors[0]


def _fetch_to_merge_base(local_ref: str, refspec: str, token: str) -> None:
    # A depth would truncate a complete clone.
    _run_fetch(token, ["--depth=1"] if _list_shallow_commits() else [], refspec)
    for depth_flag in _FETCH_DEPTH_FLAGS:
        if _has_merge_base(local_ref) or not _list_shallow_commits():
            return
        _run_fetch(token, [depth_flag], refspec, resolve_commit("HEAD") or "HEAD")


def _list_shallow_commits() -> set[str]:
    path = Path(query_git("rev-parse", "--git-path", "shallow") or "")
    return set(path.read_text().split()) if path.is_file() else set()


def _has_merge_base(ref: str) -> bool:
    """Return whether `ref` has a merge base with HEAD, and no missing commit could be a nearer one."""
    commit = resolve_commit(ref)
    merge_base = commit and query_git("merge-base", "HEAD", commit)
    if not commit or not merge_base:
        return False
    later_commits = query_git("rev-list", "HEAD", commit, f"^{merge_base}") or ""
    return _list_shallow_commits().isdisjoint(later_commits.split())


def _run_fetch(token: str, flags: list[str], *refspecs: str) -> None:
    environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    if token:
        # The environment keeps the token out of the process list and .git/config. The empty value discards
        # a header that actions/checkout persisted, since two are rejected.
        credentials = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        first_index = int(environment.get("GIT_CONFIG_COUNT") or 0)
        for index, value in enumerate(("", f"Authorization: basic {credentials}"), first_index):
            environment[f"GIT_CONFIG_KEY_{index}"] = f"http.{os.environ['GITHUB_SERVER_URL']}/.extraheader"
            environment[f"GIT_CONFIG_VALUE_{index}"] = value
            environment["GIT_CONFIG_COUNT"] = str(index + 1)
    command = ["git", "fetch", "--quiet", "--no-tags", "--no-recurse-submodules", *flags, "origin", *refspecs]
    try:
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_GIT_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise FetchError(f"git fetch timed out after {_GIT_TIMEOUT_S} s") from None
    if result.returncode:
        raise FetchError(result.stderr.strip())
