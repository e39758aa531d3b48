"""The error that a failed provider call raises, and truncation of its message."""

from typing import Literal

from errorbar.truncation import KEY_CHARACTERS

ProviderErrorKind = Literal[
    "timeout", "crash", "rate_limit", "unavailable", "rejected", "bad_reply", "blocked"
]
"""
timeout      no complete response within `timeout_s`
crash        the system under test failed: an exception, a non-zero exit, a 5xx from an `http` provider
rate_limit   the server asks for fewer calls
unavailable  the connection failed, a model API had a transient error, or a command's setup or teardown failed
rejected     the server rejected this request
bad_reply    the response has no parsable answer
blocked      no call can succeed: an invalid key, an exhausted quota, a wrong URL or model
"""

MAX_RESPONSE_BYTES = 16 * 2**20
_MAX_EXCERPT_LENGTH = 500


class ProviderError(Exception):
    """A provider call failed. The engine decides from these fields whether to retry it."""

    def __init__(
        self,
        fault: ProviderErrorKind,
        message: str,
        *,
        retry: bool = False,
        wait_s: float | None = None,
        target_failed: bool = False,
        traceback: str | None = None,
    ):
        super().__init__(replace_surrogates(message))
        self.fault, self.traceback = fault, traceback
        self.retry = retry
        """Whether the same call may succeed later."""
        self.wait_s = wait_s
        """How long the server asked callers to wait."""
        self.target_failed = target_failed or fault in ("timeout", "crash", "rejected", "bad_reply")
        """The target received the request and failed it. False for a 429 or a refused connection."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.fault, str(self)), self.__dict__


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each lone surrogate, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def format_error_excerpt(text: str) -> str:
    """Return the start of `text` on one line, for an error message, without a partial API key at its end."""
    excerpt = " ".join(text[:_MAX_EXCERPT_LENGTH].split())
    if len(text) <= _MAX_EXCERPT_LENGTH:
        return excerpt or "(empty)"
    return excerpt.rstrip(KEY_CHARACTERS) + "..."
