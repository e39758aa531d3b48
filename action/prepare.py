"""Prepare a gate against git: fetch the base, and choose the cache keys of the trial history.

An invalid input is left for the gate step to report.
"""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path

import workflow
from base_ref import FetchError, fetch_base_ref, query_git, resolve_commit

_GIT_PREFIX = "git:"
# GitHub scopes a cache to the job's ref. These events have a ref that no other build can read.
_PROPOSAL_EVENTS = ("pull_request", "merge_group")
# Other events, such as pull_request_target, have the default branch's scope whichever commit they test.
_BRANCH_EVENTS = ("push", "schedule", "workflow_dispatch")


def main() -> None:
    against, directory = os.environ["INPUT_AGAINST"], Path(os.environ["INPUT_WORKING_DIRECTORY"] or ".")
    if not against.startswith(_GIT_PREFIX) or against == _GIT_PREFIX or not directory.is_dir():
        return
    os.chdir(directory)
    previous_commit = _find_previous_commit(against.removeprefix(_GIT_PREFIX))
    ref = previous_commit or against.removeprefix(_GIT_PREFIX)
    try:
        ref = fetch_base_ref(ref, os.environ["INPUT_GITHUB_TOKEN"])
    except FetchError as error:
        workflow.write_annotation("warning", f"The base could not be fetched: {error}")
    # Outside the checkout, so that no commit can supply a history.
    history_directory = Path(os.environ["RUNNER_TEMP"], "errorbar-history")
    shutil.rmtree(history_directory, ignore_errors=True)
    history_directory.mkdir()
    workflow.set_outputs(
        {
            "against": _GIT_PREFIX + ref,
            "history-directory": history_directory,
            "previous-commit": previous_commit,
        }
        | _build_cache_outputs(ref)
    )


def _find_previous_commit(ref: str) -> str | None:
    """Return the previous commit of `ref` if this job is for a push to `ref`, which is then HEAD itself."""
    branch = ref.removeprefix("origin/").removeprefix("refs/heads/")
    if os.environ["GITHUB_EVENT_NAME"] != "push" or os.environ["GITHUB_REF"] != f"refs/heads/{branch}":
        return None
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    previous_commit: str = event.get("before") or ""
    # The previous commit of a new branch is all zeros.
    return previous_commit if previous_commit.strip("0") else None


def _build_cache_outputs(ref: str) -> dict[str, object]:
    identity = [os.environ[f"INPUT_{name}"] for name in ("WORKING_DIRECTORY", "SUITE", "COMMENT_KEY")]
    prefix = f"errorbar-history-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}"
    event_name, restore_keys = os.environ["GITHUB_EVENT_NAME"], [f"{prefix}-branch-"]
    if is_proposal := event_name in _PROPOSAL_EVENTS:
        # The job's own scope is searched first. Naming the merge base keeps an entry from shadowing the
        # branch's newer history once the base has moved.
        merge_base = query_git("merge-base", "HEAD", resolve_commit(ref) or "HEAD")
        restore_keys.insert(0, f"{prefix}-proposal-{merge_base}-")
    is_branch_commit = event_name in _BRANCH_EVENTS and resolve_commit("HEAD") == os.environ["GITHUB_SHA"]
    return {
        # An entry is immutable, so each job saves a new one.
        "cache-key": restore_keys[0] + secrets.token_hex(8),
        "restore-keys": "\n".join(restore_keys),
        "may-save": "true" if is_proposal or is_branch_commit else None,
    }


if __name__ == "__main__":
    main()
