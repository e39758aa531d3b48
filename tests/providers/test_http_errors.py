import time
from email.utils import formatdate

import pytest
from providers.harness import capture_provider_error, get_response
from support.server import MockResponse, make_chat_response


def make_error_response(status, headers=None, **fields):
    return MockResponse(status, {"error": {"message": "it broke", **fields}}, headers or {})


def make_gemini_quota_response(quota):
    details = [{"violations": [{"quotaId": f"GenerateRequests{quota}PerProject-FreeTier"}]}]
    return MockResponse(429, [{"error": {"code": 429, "message": "Quota exceeded", "details": details}}])


@pytest.mark.parametrize(
    ("mock_response", "fault", "retry"),
    [
        (make_error_response(400, code="content_filter"), "rejected", False),
        (make_error_response(400, code=400, type="exceed_context_size_error"), "rejected", False),
        (make_error_response(400, code="model_not_found"), "blocked", False),
        (
            make_error_response(400, message="You have reached your specified API usage limits."),
            "blocked",
            False,
        ),
        (make_error_response(400, details=[{"reason": "API_KEY_INVALID"}]), "blocked", False),
        (make_error_response(401), "blocked", False),
        (make_error_response(402), "blocked", False),
        (make_error_response(402, {"Retry-After": "1"}), "rate_limit", True),
        (make_error_response(403), "blocked", False),
        (make_error_response(403, metadata={"flagged_input": "x"}), "rejected", False),
        (make_error_response(403, code="misalignment_policy_violation"), "rejected", False),
        (make_error_response(404), "blocked", False),
        (make_error_response(408), "unavailable", True),
        (make_error_response(409), "unavailable", True),
        (make_error_response(429, code="rate_limit_exceeded"), "rate_limit", True),
        (make_error_response(429, type="insufficient_quota", code="unfamiliar"), "blocked", False),
        (make_error_response(429, code="project_spend_limit_exceeded"), "blocked", False),
        (make_error_response(429, details={"error_code": "enforced_spend_limit_reached"}), "blocked", False),
        (make_error_response(429, details={"error_code": "ramp_limit_exceeded"}), "rate_limit", True),
        (make_error_response(429, {"x-should-retry": "true"}, code="insufficient_quota"), "blocked", False),
        (make_error_response(429, {"Retry-After": "86400"}), "blocked", False),
        (make_gemini_quota_response("PerDay"), "blocked", False),
        (make_gemini_quota_response("PerMinute"), "rate_limit", True),
        (make_error_response(429, type="budget_exceeded", code="429"), "blocked", False),
        (make_error_response(429, code="organization_usage_limit_exceeded"), "blocked", False),
        (make_error_response(529), "unavailable", True),
        (make_error_response(500, {"x-should-retry": "false"}), "unavailable", False),
        (make_error_response(400, {"x-should-retry": "true"}), "rejected", True),
        (make_error_response(200, code=502), "unavailable", True),
        (make_error_response(200, code=429), "rate_limit", True),
        (make_error_response(200, code=400), "rejected", False),
        (make_error_response(200, code="bio_policy"), "rejected", False),
        (make_error_response(200, code="data_residency_mismatch"), "blocked", False),
        (make_error_response(200, type="insufficient_quota"), "blocked", False),
        (MockResponse(body={"error": "it broke"}), "unavailable", True),
        (
            MockResponse(body={"choices": [{"message": {"content": "Par"}, "error": {"code": 502}}]}),
            "unavailable",
            True,
        ),
        (make_chat_response("Par", finish_reason="error"), "unavailable", True),
        (MockResponse(body={"choices": []}), "bad_reply", True),
        (MockResponse(body={"choices": [{"message": {}}]}), "bad_reply", True),
        (MockResponse(body={"choices": [{"message": {"content": 7}}]}), "bad_reply", False),
        (MockResponse(body="<html>Welcome</html>"), "bad_reply", False),
        (MockResponse(body=""), "bad_reply", False),
        (MockResponse(body='{"x":' + "[" * 100_000), "bad_reply", False),
        (MockResponse(500, "[" * 100_000), "unavailable", True),
    ],
)
def test_model_api_errors_are_classified(mock_response, fault, retry):
    provider_error = capture_provider_error(get_response, "openai", mock_response)
    assert (provider_error.fault, provider_error.retry) == (fault, retry)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "it broke", "code": 7}},
        {"object": "error", "message": "it broke"},
        [{"error": {"message": "it broke"}}],
        {"error": "it broke"},
        {"detail": [{"msg": "it broke"}]},
        "<html>\nit broke\n" + "<p>padding</p> " * 10_000,
        b"\xff it broke",
        b'{"error": {"message": "it broke \\ud800"}}',
    ],
    ids=range(8),
)
def test_error_includes_server_message_and_request_id(body):
    message = str(
        capture_provider_error(get_response, "openai", MockResponse(400, body, {"x-request-id": "req_1"}))
    )
    assert "it broke" in message
    assert "req_1" in message
    assert len(message) < 600


def test_truncated_message_contains_no_partial_key():
    assert "sk-" not in str(
        capture_provider_error(get_response, "openai", MockResponse(400, "word " * 98 + "sk-" + "s" * 40))
    )


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "3", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "3", "retry-after-ms": "nan"}, 3),
        *(({"Retry-After": text}, None) for text in ("0", "-1", "nan", "inf", "soon", formatdate(0))),
    ],
)
def test_retry_after_headers_are_parsed(headers, wait_s):
    provider_error = capture_provider_error(get_response, "openai", make_error_response(429, headers))
    assert (provider_error.retry, provider_error.wait_s) == (True, wait_s)


def test_retry_after_accepts_http_date():
    headers = {"Retry-After": formatdate(time.time() + 60, usegmt=True)}
    assert 50 < capture_provider_error(get_response, "openai", make_error_response(503, headers)).wait_s <= 60


@pytest.mark.parametrize(
    ("status", "fault", "retry"),
    [
        (500, "crash", True),
        (429, "rate_limit", True),
        (401, "blocked", False),
        (403, "rejected", False),
        (404, "rejected", False),
        (422, "rejected", False),
    ],
)
def test_http_provider_error_status_is_classified(status, fault, retry):
    provider_error = capture_provider_error(get_response, "http", MockResponse(status, "sorry"))
    assert (provider_error.fault, provider_error.retry, str(provider_error)) == (
        fault,
        retry,
        f"HTTP {status}: sorry",
    )
