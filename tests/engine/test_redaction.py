"""Every text field of a trial record is redacted, unless it is a listed identifier."""

import msgspec
import pytest
from msgspec import inspect

from errorbar.engine.redaction import redact_trial
from errorbar.records.exchange import CheckResult, Message, Usage
from errorbar.records.run import TrialDetail
from errorbar.suite import SecretRegistry

SECRET = "Zq8wk4TnVb7mx2RpHd5yc9Lf"
IDENTIFIER_PATHS = {"variant", "case", "digest", "read_vars", "checks.name"}


def create_secrets(value=SECRET):
    secrets = SecretRegistry({})
    secrets.add([value])
    return secrets


def create_trial(**fields):
    return TrialDetail(variant="a", case="b", index=0, outcome="fail", **fields)


def create_sample(type_info):
    """Return JSON data of the type `type_info`, with `SECRET` in every string."""
    match type_info:
        case inspect.StrType() | inspect.AnyType():
            return SECRET
        case inspect.IntType() | inspect.FloatType():
            return 1
        case inspect.BoolType():
            return False
        case inspect.LiteralType():
            return type_info.values[0]
        case inspect.Metadata():
            return create_sample(type_info.type)
        case inspect.UnionType():
            return create_sample(next(item for item in type_info.types if item != inspect.NoneType()))
        case inspect.CollectionType():
            return [create_sample(type_info.item_type)]
        case inspect.TupleType():
            return [create_sample(item) for item in type_info.item_types]
        case inspect.DictType():
            return {SECRET: create_sample(type_info.value_type)}
        case inspect.StructType():
            # `bills` is recursive, and holds copies of results that are already redacted.
            fields = [field for field in type_info.fields if field.encode_name != "bills"]
            return {field.encode_name: create_sample(field.type) for field in fields}
    raise AssertionError(f"create_sample does not support {type_info}")


def find_secret_paths(value, path=()):
    if isinstance(value, dict):
        return {
            secret_path
            for key, item in value.items()
            for secret_path in find_secret_paths([key, item], (*path, key))
        }
    if isinstance(value, list | tuple):
        return {secret_path for item in value for secret_path in find_secret_paths(item, path)}
    return {".".join(path)} if value == SECRET else set()


def test_every_text_field_except_identifiers_is_redacted():
    sample = create_sample(inspect.type_info(TrialDetail))
    assert find_secret_paths(sample) > {"output", "checks.reason", "messages.tool_calls.result"}
    redacted = redact_trial(msgspec.convert(sample, TrialDetail), create_secrets())
    assert find_secret_paths(msgspec.to_builtins(redacted)) == IDENTIFIER_PATHS
    assert msgspec.json.decode(msgspec.json.encode(redacted), type=TrialDetail) == redacted


def test_trial_without_secret_is_not_copied():
    trial = create_trial(output="yes")
    assert redact_trial(trial, create_secrets()) is trial


@pytest.mark.parametrize(("field", "is_flagged"), [("output", True), ("reasoning", False), ("reason", False)])
def test_only_redacted_check_input_prevents_regrading(field, is_flagged):
    redacted = redact_trial(create_trial(**{field: SECRET}), create_secrets())
    assert (getattr(redacted, field), redacted.scrubbed) == ("[secret]", is_flagged)


def test_truncated_secret_is_redacted_from_reasons():
    reason = f"got {SECRET[:16]}..."
    trial = create_trial(reason=reason, checks=(CheckResult("equals", "fail", 0, reason),))
    redacted = redact_trial(trial, create_secrets())
    assert redacted.reason == redacted.checks[0].reason == "got [secret]..."


@pytest.mark.parametrize("placeholder", ["assistant", "length", "tokens"])
def test_placeholder_secret_does_not_change_enumerations_or_field_names(placeholder):
    trial = create_trial(stop="length", usage=Usage(input_tokens=1), messages=(Message("assistant", "yes"),))
    assert redact_trial(trial, create_secrets(placeholder)) == trial
