"""Redact secrets from a trial before it is written."""

from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from errorbar.records.digest import encode_canonical_json
from errorbar.records.exchange import CheckResult, Message, TurnMetrics
from errorbar.records.replay import TrialReplay
from errorbar.records.run import TrialDetail
from errorbar.records.trace import ModelCall
from errorbar.suite import SecretRegistry

_EXEMPT_FIELDS: dict[type[Struct], tuple[str, ...]] = {
    # `bills` holds only counts, fixed reasons, and results that were redacted when they were written.
    TrialDetail: ("variant", "case", "digest", "read_vars", "outcome", "stop", "bills"),
    CheckResult: ("name", "outcome"),
    Message: ("role",),
    ModelCall: ("stop",),
    TurnMetrics: ("stop",),
    TrialReplay: ("source",),
}
"""Identifiers and enumerations, which readers match exactly. Every other field is redacted."""

_GRADED_FIELDS = ("output", "tool_calls", "retrieved", "messages", "turns")
"""The inputs of checks. A trial cannot be graded again once one of them has been redacted."""


def redact_trial(trial: TrialDetail, secrets: SecretRegistry) -> TrialDetail:
    """Return `trial` with `secrets` redacted from every field that is not in `_EXEMPT_FIELDS`."""
    if not secrets.may_contain_secret(trial):
        return trial
    redacted: TrialDetail = redact_record(trial, secrets)
    is_answer_changed = any(
        encode_canonical_json(getattr(redacted, name)) != encode_canonical_json(getattr(trial, name))
        for name in _GRADED_FIELDS
    )
    return replace(redacted, scrubbed=is_answer_changed)


def redact_record(value: Any, secrets: SecretRegistry) -> Any:
    """Return `value`, which is a record or a tuple of them, with `secrets` redacted."""
    if isinstance(value, tuple):
        return tuple(redact_record(item, secrets) for item in value)
    if not isinstance(value, Struct):
        return secrets.redact_data(to_builtins(value))
    exempt_fields = _EXEMPT_FIELDS.get(type(value), ())
    changes = {}
    for name in value.__struct_fields__:
        if name in exempt_fields:
            continue
        field_value = getattr(value, name)
        if name in ("reason", "error") and isinstance(field_value, str):
            # A reason quotes a truncated response, so it may hold only part of a secret.
            changes[name] = secrets.redact_excerpt(field_value)
        else:
            changes[name] = redact_record(field_value, secrets)
    return replace(value, **changes)
