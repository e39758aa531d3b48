import os

import pytest

from errorbar.suite import SecretRegistry

TOKEN = "Zq8planted77Value0123456789abcdefXY"
HOOK = "https://hooks.slack.com/services/T01/B02/"

# The name, the value, and the part of it that is secret.
CREDENTIALS = [
    ("GH_PAT", f"ghp_{TOKEN}", TOKEN),
    ("GH_PAT", "short7pat", "short7pat"),
    ("GHPAT", "short8pat", "short8pat"),
    ("APIKEY", "short7key", "short7key"),
    ("DBPASS", "short7pass", "short7pass"),
    ("SENTRY_DSN", f"https://{TOKEN}@o1.ingest.sentry.io/42", TOKEN),
    ("SENTRY_DSN", "https://publickeyvalue@sentry.example/42", "publickeyvalue"),
    ("SLACK_WEBHOOK_URL", HOOK + TOKEN, TOKEN),
    ("SLACK_WEBHOOK_URL", HOOK + "X" * 24, "X" * 24),
    ("SLACK_WEBHOOK_URL", HOOK + "abcd", "T01/B02/abcd"),
    ("ALERTS", f"https://discord.com/api/webhooks/1234/{TOKEN}", TOKEN),
    ("ALERTS", HOOK + TOKEN, TOKEN),
    ("REMOTE", f"https://{TOKEN}@github.com/a/b", TOKEN),
    ("BLOB", f"https://a.blob.core.windows.net/c?sv=2024&sig={TOKEN}%3D", TOKEN),
    ("STORAGE", f"AccountName=a;AccountKey={TOKEN}==;EndpointSuffix=b", TOKEN),
    ("DATABASE_URL", "postgres://app:hunter@db/app", "hunter"),
    ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer {TOKEN},a=b", TOKEN),
    ("SERVICE_ACCOUNT", f'{{"type": "a", "client_secret": "{TOKEN}"}}', TOKEN),
    ("API_KEYS", f"first1{TOKEN},second2{TOKEN[::-1]}", TOKEN),
    ("GPG_PASSPHRASE", "correct horse battery", "correct horse battery"),
    ("DEPLOY", f"-----BEGIN PRIVATE KEY-----\n{TOKEN}\n-----END PRIVATE KEY-----", TOKEN),
    ("BOT", f"xoxb-{TOKEN}", TOKEN),
    ("SESSION", f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.{TOKEN}", TOKEN),
]
ORDINARY_VARIABLES = {
    "PATH": "/opt/python3.15/bin:/usr/local/bin:/usr/bin",
    "GITHUB_SHA": "06e8324a1b2c3d4e5f60718293a4b5c6d7e8f901",
    "GITHUB_REF_NAME": "feature/sk-1234-add-webhook-retry-support",
    "OPENAI_BASE_URL": "https://example.com/deployments/gpt-4o-mini-2024-07-18",
    "APP_WEBHOOK_URL": "http://localhost:5678/webhook/chat",
    "WEBHOOK_EVENT": "payment_succeeded",
    "DB_DSN": "postgresql://postgres@localhost:5432/app",
    "STOP_TOKENS": "<|endoftext|>,<|im_end|>",
    "CACHE_KEY": "gpt-4o-mini",
    "AUTH_DOMAIN": "tenant123.eu.example.com",
    "MAX_TOKENS": "100000000",
    "GIT_AUTHOR_NAME": "Some Long Name",
    "TLS_KEY": os.__file__,
    "COMPAT": "legacy2024mode",
    "GLIBC_COMPAT": "manylinux2014",
    "USE_EXPAT": "system2bundled",
    "PYTHONPATH": "/opt/app2/src:/opt/app2/lib",
    "PROXY_BYPASS": "internal.example.com",
    "PATTERN": "customer-2024-[0-9]+",
}


def run_and_collect_output(project):
    results = [
        project.run_cli("run"),
        project.run_cli("report", "--format", "html"),
        project.run_cli("show", "latest", "a"),
    ]
    return "".join(result.out + result.err for result in results).encode() + project.read_stored_bytes()


def write_suite(project, source):
    project.write("bot.py", source)
    test = {"id": "a", "vars": {"q": "a"}, "assert": [{"type": "equals", "value": "yes"}]}
    project.write_suite(providers=["python:bot.py:answer"], tests=[test])


@pytest.mark.parametrize(("name", "value", "secret"), CREDENTIALS)
@pytest.mark.parametrize("statement", ["return {}", "raise RuntimeError({})"])
def test_echoed_credential_is_redacted_in_storage_and_output(
    project, monkeypatch, name, value, secret, statement
):
    monkeypatch.setenv(name, value)
    write_suite(
        project, f"import os\ndef answer(request):\n    {statement.format(f'os.environ[{name!r}]')}\n"
    )
    output = run_and_collect_output(project)
    assert b"[secret]" in output
    assert secret.encode() not in output


def test_credential_variable_set_during_run_is_redacted(project, monkeypatch):
    monkeypatch.setenv("GH_PAT", "")  # Registers its removal after the test.
    monkeypatch.delenv("GH_PAT")
    write_suite(
        project, f"import os\ndef answer(request):\n    return os.environ.setdefault('GH_PAT', {TOKEN!r})\n"
    )
    project.run()
    assert project.read_trials("a")[0]["output"] == "[secret]"
    assert TOKEN.encode() not in project.read_stored_bytes()


def test_non_secret_values_are_not_redacted():
    secrets = SecretRegistry(ORDINARY_VARIABLES | {name: value for name, value, _ in CREDENTIALS})
    for text in [*ORDINARY_VARIABLES.values(), "See https://hooks.slack.com/services/ or postgres://db/app"]:
        assert secrets.redact_excerpt(text) == text
        assert not secrets.may_contain_secret(text)
