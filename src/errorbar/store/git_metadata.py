"""Read the commit and branch that a run tests, from git and the CI environment."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.git_base import ACCEPTANCE_SUFFIX
from errorbar.records.snapshot import Origin
from errorbar.store.baselines import BASELINE_SUFFIX
from errorbar.store.ledger import LEDGER_SUFFIX

_GIT_TIMEOUT_S = 10
_HASH_BATCH_SIZE = 500

# Exclude baselines, ledgers and acceptances: writing them does not change the system under test.
_STATE_PATTERNS = (f"*{BASELINE_SUFFIX}", f"*{LEDGER_SUFFIX}", f"*{ACCEPTANCE_SUFFIX}/*.yaml")
_CODE_PATHSPEC = ("--", ":(top)", *(f":(top,exclude){pattern}" for pattern in _STATE_PATTERNS))


_DOCUMENT_NAME = re.compile(
    r"(.*/)?((README|CHANGELOG|CONTRIBUTING|LICENSE|SECURITY|CODE_OF_CONDUCT)([_.-]\w+)?\.(md|rst|txt)"
    r"|README|LICENSE|CODEOWNERS|\.gitignore)",
    re.IGNORECASE,
)
# Prose, lock files and packaging metadata mention the README without passing it to a system.
_NON_SOURCE_PATTERNS = ("*.md", "*.rst", "*.txt", "*.lock", "*pyproject.toml", "*setup.py", "*setup.cfg")


def read_origin(directory: Path, excluded_paths: Collection[Path] = ()) -> Origin:
    """Return the git and CI metadata for `directory`, which is empty outside a git checkout and CI.

    The code digest omits `excluded_paths`.
    """
    return add_ci_metadata(_read_checkout(directory, excluded_paths), os.environ)


def _read_checkout(directory: Path, excluded_paths: Collection[Path]) -> Origin:
    top = run_git(directory, "rev-parse", "--show-toplevel")
    if top is None:
        return Origin()
    root = Path(top.removesuffix("\n"))
    status = run_git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=no", *_CODE_PATHSPEC)
    lines = (status or "").splitlines()
    # git writes "(initial)" and "(detached)" where there is no commit or branch.
    headers = dict(
        line.split(" ", 2)[1:] for line in lines if line.startswith("# ") and not line.endswith(")")
    )
    dirty = any(not line.startswith("# ") for line in lines)
    blobs = _hash_tracked_files(root, dirty) if status else None
    code = code_without_documents = None
    if blobs is not None and "branch.oid" in headers:
        code, code_without_documents = _digest_blobs(blobs, root, excluded_paths)
    ahead = int(headers.get("branch.ab", "0").split()[0].replace("?", "0"))
    commit, branch = headers.get("branch.oid"), headers.get("branch.head")
    return Origin(
        commit=commit,
        branch=branch,
        dirty=dirty,
        unpushed=ahead > 0,
        code=code,
        code_without_documents=None if code_without_documents == code else code_without_documents,
    )


def _digest_blobs(blobs: Mapping[str, str], root: Path, excluded_paths: Collection[Path]) -> tuple[str, str]:
    """Return the digest of `blobs` with and without the project's documents."""
    skipped = {os.path.relpath(path.resolve(), root) for path in excluded_paths}
    files = {name: blob for name, blob in blobs.items() if name not in skipped}
    code_files = {name: blob for name, blob in files.items() if not _DOCUMENT_NAME.fullmatch(name)}
    return compute_digest(encode_canonical_json(files)), compute_digest(encode_canonical_json(code_files))


def read_commit_origin(directory: Path, commit: str, excluded_paths: Collection[Path] = ()) -> Origin | None:
    """Return the origin of a clean checkout of `commit`, or `None` if the repository lacks it."""
    top = run_git(directory, "rev-parse", "--show-toplevel")
    listing = run_git(directory, "ls-tree", "-rz", "--full-tree", "--end-of-options", commit)
    if top is None or listing is None:
        return None
    blobs = {
        name: metadata.split()[2]
        for metadata, _, name in (entry.partition("\t") for entry in listing.split("\0") if entry)
        if not any(fnmatchcase(name, pattern) for pattern in _STATE_PATTERNS)
    }
    code, code_without_documents = _digest_blobs(blobs, Path(top.removesuffix("\n")), excluded_paths)
    return Origin(commit=commit, code=code, code_without_documents=code_without_documents)


def may_read_documents(directory: Path) -> bool:
    """Return whether a source file has a string that ends with a project document's name or a glob for it."""
    names = r"(readme|changelog|contributing|license|security|code_of_conduct|\*)[[:alnum:]_.-]*"
    pattern = rf"""(["'/]{names}\.(md|rst|txt)|["']\.(md|rst|txt)|["'/]readme)["']|file://[^ ]*readme"""
    patterns = (*_NON_SOURCE_PATTERNS, *_STATE_PATTERNS, "*.gitignore", ".github/*", "*Dockerfile", "*.in")
    pathspecs = (f":(top,exclude){pattern}" for pattern in patterns)
    return run_git(directory, "grep", "-qIiE", "-e", pattern, "--", ":(top)", *pathspecs) is not None


def _hash_tracked_files(root: Path, dirty: bool) -> dict[str, str] | None:
    """Return the blob hash of each tracked file in the working tree.

    A commit or a rebase does not change the result.
    """
    listing = run_git(root, "ls-files", "-sz", *_CODE_PATHSPEC)
    changed = run_git(root, "ls-files", "-mz", *_CODE_PATHSPEC) if dirty else ""
    if listing is None or changed is None:
        return None
    entries = (entry.partition("\t") for entry in listing.split("\0") if entry)
    blobs = {name: metadata.split()[1] for metadata, _, name in entries}
    names = sorted(set(changed.split("\0")) - {""})
    for name in names:
        del blobs[name]
    files = [name for name in names if (root / name).is_file()]
    for start in range(0, len(files), _HASH_BATCH_SIZE):
        batch = files[start : start + _HASH_BATCH_SIZE]
        if (hashes := run_git(root, "hash-object", "--", *batch)) is None:
            return None
        blobs |= zip(batch, hashes.split(), strict=True)
    return blobs


def run_git(directory: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        process = subprocess.run(
            command, cwd=directory, capture_output=True, timeout=_GIT_TIMEOUT_S, check=True
        )
    except OSError, subprocess.SubprocessError:
        return None
    return process.stdout.decode(errors="replace")


class _CiJob(NamedTuple):
    url: str | None
    commit: str | None
    branch: str | None
    is_pull_request: bool


def add_ci_metadata(origin: Origin, environ: Mapping[str, str]) -> Origin:
    if (job := _detect_ci_job(environ)) is None:
        return origin
    # A job can check out another commit, or another repository, which is not on the job's branch.
    is_job_commit = origin.commit in (None, job.commit)
    return replace(
        origin,
        commit=origin.commit or job.commit,
        branch=origin.branch or (job.branch if is_job_commit else None),
        job=job.url,
        proposed=job.is_pull_request,
    )


def _detect_ci_job(environ: Mapping[str, str]) -> _CiJob | None:
    def get_variable(name: str) -> str | None:
        return environ.get(name) or None

    if run := get_variable("GITHUB_RUN_ID"):
        run_url = (
            f"{get_variable('GITHUB_SERVER_URL')}/{get_variable('GITHUB_REPOSITORY')}/actions/runs/{run}"
        )
        pushed = get_variable("GITHUB_REF_NAME") if get_variable("GITHUB_REF_TYPE") == "branch" else None
        # A job triggered by a comment or a workflow reports the default branch, whichever commit it tests.
        trusted = get_variable("GITHUB_EVENT_NAME") in (
            "push",
            "schedule",
            "workflow_dispatch",
            "repository_dispatch",
        )
        return _CiJob(
            run_url, get_variable("GITHUB_SHA"), get_variable("GITHUB_HEAD_REF") or pushed, not trusted
        )
    if url := get_variable("CI_JOB_URL"):
        source = get_variable("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME") or get_variable(
            "CI_EXTERNAL_PULL_REQUEST_SOURCE_BRANCH_NAME"
        )
        return _CiJob(
            url, get_variable("CI_COMMIT_SHA"), source or get_variable("CI_COMMIT_BRANCH"), source is not None
        )
    if url := get_variable("BUILDKITE_BUILD_URL"):
        is_pull_request = get_variable("BUILDKITE_PULL_REQUEST") not in (None, "false")
        return _CiJob(
            url, get_variable("BUILDKITE_COMMIT"), get_variable("BUILDKITE_BRANCH"), is_pull_request
        )
    if url := get_variable("CIRCLE_BUILD_URL"):
        return _CiJob(
            url,
            get_variable("CIRCLE_SHA1"),
            get_variable("CIRCLE_BRANCH"),
            get_variable("CIRCLE_PR_NUMBER") is not None,
        )
    if get_variable("JENKINS_URL"):
        source = get_variable("CHANGE_BRANCH")
        return _CiJob(
            get_variable("BUILD_URL"),
            get_variable("GIT_COMMIT"),
            source or get_variable("BRANCH_NAME"),
            source is not None,
        )
    return None
