"""The security headers of every page, and validation of requests that write."""

from collections.abc import Mapping
from http import HTTPStatus

from errorbar.reports.html import CONTENT_SECURITY_POLICY

SECURITY_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, a browser sends our own forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


_MAX_FORM_BYTES = 1024


def validate_post_request(
    headers: Mapping[str, str], content_length: int | None
) -> tuple[HTTPStatus, str] | None:
    """Return the status and message that reject a POST request, or `None` if it is acceptable.

    Another local port is a different origin. A client with no origin headers still needs the CSRF token.
    """
    expected_origin = f"http://{headers['Host']}".lower()
    if headers.get("Origin", expected_origin).lower() != expected_origin or headers.get(
        "Sec-Fetch-Site"
    ) not in (
        None,
        "same-origin",
    ):
        return HTTPStatus.FORBIDDEN, "Only the viewer's own pages may write.\n"
    if content_length is None:
        return HTTPStatus.LENGTH_REQUIRED, "Send a Content-Length.\n"
    if content_length > _MAX_FORM_BYTES:
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A form must be at most {_MAX_FORM_BYTES} bytes.\n"
    if "Content-Encoding" in headers:
        return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "A form must not be compressed.\n"
    return None
