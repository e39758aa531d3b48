"""Compare a push with the branch's last gated commit, which the restored history directory names.

The previous commit has no history if its job was skipped or cancelled, as when merges follow each other
quickly. The last gated commit has one, and comparing with it also tests the commits in between.
"""

import json
import os
from pathlib import Path

import workflow
from base_ref import FetchError, fetch_base_ref, query_git, resolve_commit


def main() -> None:
    against = os.environ["FETCHED_AGAINST"]
    if previous_commit := os.environ["PREVIOUS_COMMIT"]:
        os.chdir(os.environ["INPUT_WORKING_DIRECTORY"] or ".")
        record_path = Path(os.environ["HISTORY_DIRECTORY"], "last-push.json")
        against = "git:" + _select_base(record_path, previous_commit)
    workflow.set_outputs({"against": against})


def _select_base(record_path: Path, previous_commit: str) -> str:
    """Return the base of this push, and store the pair of commits in `record_path` unless it has a newer."""
    branch, head, base = os.environ["GITHUB_REF"], resolve_commit("HEAD"), previous_commit
    record = json.loads(record_path.read_bytes()) if record_path.exists() else {}
    # A branch without a cache restores the default branch's.
    if record.get("branch") == branch:
        if record["head"] == head:
            return str(record["base"]) if _fetch_merge_base(record["base"]) else previous_commit
        merge_base = _fetch_merge_base(record["head"])
        if merge_base == head:
            return previous_commit
        if merge_base == record["head"]:
            base = record["head"]
    record_path.write_text(json.dumps({"branch": branch, "base": base, "head": head}))
    return base


def _fetch_merge_base(commit: str) -> str | None:
    """Return the merge base of HEAD and `commit`, or `None` if a forced push has removed `commit`."""
    try:
        return query_git("merge-base", "HEAD", fetch_base_ref(commit, os.environ["INPUT_GITHUB_TOKEN"]))
    except FetchError:
        return None


if __name__ == "__main__":
    main()
