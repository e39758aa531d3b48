"""Distinguish errors of the system under test, which are final, from infrastructure errors."""

import re
from collections.abc import Mapping
from typing import Any

from errorbar.providers import PROVIDERS
from errorbar.records.run import TrialResult

CAUSE_INFRASTRUCTURE, CAUSE_INTERRUPTED = "infrastructure error", "interrupted"
"""The `reason` of the last entry in `bills`, if the trial has no answer and may be run again."""

# Run files without `system_error` record an error's cause only in its text. These texts are frozen with them.
_LEGACY_INFRASTRUCTURE_REASON = re.compile(
    r"HTTP (3\d\d|40[157]|429):|no connection to |cannot (connect to|start|make a scratch|read SSL_CERT_FILE)"
    r"|the connection (to .* failed: Cannot connect to host|failed: the process)|the proxy in the environment"
    r"|(setup|teardown) failed: |the run stopped after this call|its worker was lost "
)
_LEGACY_TOOL_REASON = "a tool broke: "


def get_called_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config of the provider that makes the call: `config`, or that of the provider it wraps."""
    called_config: Mapping[str, Any] = (
        config["provider"] if config.get("type") == "promptfoo-prompt" else config
    )
    return called_config


def is_app_config(config: Mapping[str, Any]) -> bool:
    """Return whether a variant's `config` names the user's own system, as opposed to a model API."""
    provider_type = get_called_config(config).get("type")
    return (
        provider_type is None
        or provider_type not in PROVIDERS.get_names()
        or not PROVIDERS.find(provider_type).is_model
    )


def is_retryable(result: TrialResult, *, is_app: bool, has_answer: bool) -> bool:
    """Return whether resuming may replace `result`. With `has_answer`, its stored answer can be regraded.

    Retrying a trial until it has no error would bias the sample toward the system's successes.
    """
    if result.outcome != "error" or result.system_error:
        return False
    if result.digest is not None:
        # A redacted answer cannot be regraded. It is sampled again only if no check has graded it.
        return has_answer or not result.checks
    if get_retry_cause(result):
        return True
    if result.reason.startswith(_LEGACY_TOOL_REASON):
        return False
    return not (is_app and result.calls) or bool(_LEGACY_INFRASTRUCTURE_REASON.match(result.reason))


def get_retry_cause(result: TrialResult) -> str:
    """Return `CAUSE_INFRASTRUCTURE`, `CAUSE_INTERRUPTED`, or "" if `result` records neither."""
    return result.bills[-1].reason if result.bills else ""
