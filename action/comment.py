"""Create or update one pull request comment. This step does not affect the verdict."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import workflow

_TIMEOUT_S = 20
_PERMISSION_HINT = (
    " The token needs 'pull-requests: write', which a pull request from a fork does not get."
    " Set 'comment: false' to disable the comment."
)


def main() -> None:
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    if not (pull_request := event.get("pull_request")):
        return
    marker = _build_marker()
    report = Path(os.environ["MARKDOWN_FILE"]).read_text(encoding="utf-8")
    body = f"{marker}\n{report}\n{_format_footer(pull_request['head']['sha'])}\n"
    try:
        _upsert_comment(pull_request["number"], marker, body)
    except (OSError, HTTPException, ValueError) as error:
        is_access_denied = isinstance(error, HTTPError) and error.code in (
            HTTPStatus.FORBIDDEN,
            HTTPStatus.NOT_FOUND,
        )
        message = f"The comment was not updated ({error}). The result is in the job summary."
        workflow.write_annotation("warning", message + (_PERMISSION_HINT if is_access_denied else ""))


def _build_marker() -> str:
    """Return the HTML comment that identifies the comment of this suite and `comment-key`."""
    suite = os.path.normpath(Path(os.environ["INPUT_WORKING_DIRECTORY"], os.environ["INPUT_SUITE"]))
    # A digest, so that no key can close the HTML comment.
    digest = hashlib.sha256(json.dumps([suite, os.environ["INPUT_COMMENT_KEY"]]).encode()).hexdigest()
    return f"<!-- errorbar {digest[:16]} -->"


def _format_footer(commit: str) -> str:
    """Return a footer that names `commit`, since the comment goes stale if a later job skips the gate."""
    url = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
    key = " ".join(os.environ["INPUT_COMMENT_KEY"].replace("`", "'").split())
    return (f"`{key}` · " if key else "") + f"Commit {commit[:7]} · [Job summary and log]({url})"


def _upsert_comment(pull_request_number: int, marker: str, body: str) -> None:
    issues_path = f"/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
    comments_path = f"{issues_path}/{pull_request_number}/comments"
    for comment in _iter_paginated_items(comments_path):
        if (comment.get("body") or "").startswith(marker) and _can_edit_comment(comment["user"]):
            _call_api("PATCH", f"{issues_path}/comments/{comment['id']}", body)
            return
    _call_api("POST", comments_path, body)


def _can_edit_comment(author: dict[str, Any] | None) -> bool:
    """Return whether `author` is a bot or the token's user.

    Anyone can paste the marker, and a token with write access can edit anyone's comment.
    """
    return author is not None and (author["type"] == "Bot" or author["login"] == _get_token_login())


@functools.cache
def _get_token_login() -> str | None:
    try:
        return str(_call_api("GET", "/user")[0]["login"])
    except HTTPError as error:
        # An app token, such as the workflow's default token, has no user and gets 403.
        if error.code == HTTPStatus.FORBIDDEN:
            return None
        raise


def _iter_paginated_items(path: str) -> Iterator[dict[str, Any]]:
    for page in itertools.count(1):
        items, links = _call_api("GET", f"{path}?per_page=100&page={page}")
        yield from items
        if 'rel="next"' not in links:
            return


def _call_api(method: str, path: str, body: str | None = None) -> tuple[Any, str]:
    """Send a GitHub API request, and return the response's JSON and its Link header."""
    request = Request(
        os.environ["GITHUB_API_URL"] + path,
        data=None if body is None else json.dumps({"body": body}).encode(),
        headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
        method=method,
    )
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['INPUT_GITHUB_TOKEN'].strip()}")
    with urlopen(request, timeout=_TIMEOUT_S) as response:
        return json.load(response), response.headers.get("Link", "")


if __name__ == "__main__":
    main()
