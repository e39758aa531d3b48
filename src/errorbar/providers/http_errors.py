"""Convert an unsuccessful HTTP response to a `ProviderError`."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any
lazy from email.utils import mktime_tz, parsedate_tz

import msgspec

from errorbar.provider_errors import ProviderError, ProviderErrorKind, format_error_excerpt
from errorbar.providers.http_client import HttpResponse

MAX_WAIT_S = 120
UNTYPED_JSON_DECODER = msgspec.json.Decoder()

_PERMANENT_ERROR_CODES = re.compile(
    r"insufficient_quota|billing_(not_active|hard_limit_reached|error)|credit_balance_exhausted"
    r"|\w+_spend_limit_(exceeded|reached)|model_not_found|invalid_api_key|API_KEY_INVALID"
    r"|budget_exceeded|organization_usage_limit_exceeded|data_residency_mismatch"
    r"|\w+PerDay[\w-]*"  # Gemini names the quota; its message is the same for a minute and a day.
)
# Anthropic sends these as a plain 400, with no error code.
_PERMANENT_ERROR_MESSAGES = re.compile(r"reached your specified [\w ]*usage limits|credit balance is too low")
# OpenAI and OpenRouter return 403 when a safety system or a guardrail blocks a prompt.
_MODERATION_MARKERS = re.compile(r"flagged|(content|misalignment)_policy|Request blocked")
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid")
_STATUS_BY_ERROR_CODE = {
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "authentication_error": 401,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "content_filter": 400,
    "context_length_exceeded": 400,
    "bio_policy": 400,
    "cyber_policy": 400,
    "misalignment_policy_violation": 400,
}


def make_endpoint_error(http_response: HttpResponse) -> ProviderError:
    """Convert an application's error status. A 403 or 404 may concern one case, so it is not `blocked`."""
    kind = "crash" if http_response.status >= 500 else _classify_status(http_response.status)
    error = _build_error(
        http_response, kind, _format_error_message(_extract_error(http_response.text), http_response)
    )
    error.target_failed = kind not in ("rate_limit", "blocked")
    return error


def make_model_error(http_response: HttpResponse, auth_hint: str = "", error: object = None) -> ProviderError:
    """Return the error for a model API's error status, or for an `error` object in a 200 response."""
    error = _extract_error(http_response.text) if error is None else error
    codes = _collect_error_codes(error)
    message = _format_error_message(error, http_response)
    status = _infer_status(codes) if http_response.status < 300 else http_response.status
    kind = _classify_status(status)
    if any(_PERMANENT_ERROR_CODES.fullmatch(code) for code in codes) or _PERMANENT_ERROR_MESSAGES.search(
        message
    ):
        kind = "blocked"
    elif status == 429 and message.startswith("Request too large"):
        # This one request exceeds OpenAI's limit on tokens per minute. Its code is that of any rate limit.
        kind = "rejected"
    elif status == 402:
        # OpenRouter sends Retry-After if only the in-flight requests exceed the budget.
        kind = "rate_limit" if parse_retry_after(http_response.headers) else "blocked"
    elif status == 404 or (status == 403 and not _MODERATION_MARKERS.search(http_response.text)):
        kind = "blocked"
    return _build_error(http_response, kind, f"{message} {auth_hint}" if status in (401, 403) else message)


def make_bad_response_error(
    http_response: HttpResponse, problem: str, *, retry: bool = False
) -> ProviderError:
    return ProviderError(
        "bad_reply",
        f"{problem}: {format_error_excerpt(http_response.text)}{_format_request_id(http_response)}",
        retry=retry,
    )


def decode_response[T](http_response: HttpResponse, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(http_response.text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise make_bad_response_error(
            http_response, f"the response is not the expected JSON ({error})"
        ) from None


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `retry-after-ms` or `retry-after`, or `None` if neither is valid."""
    retry_after = headers.get("retry-after", "")
    delays = (
        _parse_float(headers.get("retry-after-ms", "")) / 1000,
        _parse_float(retry_after),
        _compute_seconds_until(retry_after),
    )
    return next((delay for delay in delays if 0 < delay < math.inf), None)


def _find_retry_delay(error: object) -> float | None:
    """Return the seconds in the `RetryInfo` detail of a Google API's `error`, such as "34.5s"."""
    details = error.get("details") if isinstance(error, dict) else None
    for detail in details if isinstance(details, list) else ():
        match detail:
            case {"retryDelay": str(text)} if (
                0 < (delay_s := _parse_float(text.removesuffix("s"))) < math.inf
            ):
                return delay_s
    return None


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0


def _compute_seconds_until(date: str) -> float:
    try:
        return mktime_tz(parts) - time.time() if (parts := parsedate_tz(date)) else 0
    except ValueError, OverflowError:
        return 0


def _classify_status(status: int) -> ProviderErrorKind:
    if status < 400 or status in (401, 405, 407):
        return "blocked"
    if status == 429:
        return "rate_limit"
    return "unavailable" if status in (408, 409) or status >= 500 else "rejected"


def _build_error(http_response: HttpResponse, kind: ProviderErrorKind, message: str) -> ProviderError:
    if 300 <= http_response.status < 400:
        target = format_error_excerpt(http_response.headers.get("location", "").partition("?")[0])
        message = f"a redirect to {target}, which is not followed. Use the final URL."
    qualifier = " with an error" if http_response.status < 300 else ""
    message = f"HTTP {http_response.status}{qualifier}: {message.strip()}"
    message += _format_request_id(http_response)
    should_retry = {"true": True, "false": False}.get(http_response.headers.get("x-should-retry", ""))
    if kind == "blocked" or not (kind != "rejected" if should_retry is None else should_retry):
        return ProviderError(kind, message)
    wait_s = parse_retry_after(http_response.headers) or _find_retry_delay(_extract_error(http_response.text))
    if wait_s and wait_s > MAX_WAIT_S:
        message += f" The server asks for a wait of {wait_s:g} s, and the maximum is {MAX_WAIT_S} s."
        return ProviderError("blocked", message)
    return ProviderError(kind, message, retry=True, wait_s=wait_s)


def _extract_error(text: str) -> object:
    """Return the error object in the body `text`: nested, top-level, or the first item of an array."""
    try:
        body = msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return None
    if isinstance(body, list) and body:
        body = body[0]
    return body["error"] if isinstance(body, dict) and isinstance(body.get("error"), dict) else body


def _format_error_message(error: object, http_response: HttpResponse) -> str:
    message = error.get("message") or error.get("Message") if isinstance(error, dict) else error
    if not message or not isinstance(message, str):
        return format_error_excerpt(http_response.text)
    names = [code for code in _collect_error_codes(error) if not code.isdecimal()]
    names += filter(None, [http_response.headers.get("x-amzn-errortype", "").partition(":")[0]])
    if isinstance(error, dict) and isinstance(error.get("status"), str):
        names.append(error["status"])
    return format_error_excerpt(message) + (f" [{format_error_excerpt(names[0])}]" if names else "")


def _collect_error_codes(error: Any, depth: int = 5) -> list[str]:
    """Return the code, reason and type strings in `error`, most specific first."""
    if depth and isinstance(error, list):
        return [code for item in error for code in _collect_error_codes(item, depth - 1)]
    if not depth or not isinstance(error, dict):
        return []
    direct_codes = [
        str(error[key]) for key in ("error_code", "quotaId", "reason", "code", "type") if error.get(key)
    ]
    return _collect_error_codes(error.get("details") or error.get("violations"), depth - 1) + direct_codes


def _infer_status(codes: list[str]) -> int:
    """Return the HTTP status implied by `codes` in a 200 response, or 500 for an aborted generation."""
    for code in codes:
        if re.fullmatch(r"[45][0-9][0-9]", code):
            return int(code)
        if code in _STATUS_BY_ERROR_CODE:
            return _STATUS_BY_ERROR_CODE[code]
    return 500


def _format_request_id(http_response: HttpResponse) -> str:
    request_id = next(filter(None, map(http_response.headers.get, _REQUEST_ID_HEADERS)), None)
    return f" (request id {format_error_excerpt(request_id)})" if request_id else ""
