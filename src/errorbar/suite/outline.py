"""Summarize a suite as serializable data, and list the changes between two versions of it."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.git_base import SuiteChanges
from errorbar.suite.model import Case, LoadedSuite


class CaseOutline(Struct, frozen=True, kw_only=True):
    """The parts of a case that determine whether it runs and how strictly it is graded."""

    id: str
    inputs_digest: str
    requirements: frozenset[str]
    """A digest of each check, and of `must_pass`. Adding one cannot turn a failure into a pass."""
    allowances: frozenset[str]
    """A digest of each setting that can turn a failure into a pass."""
    is_active: bool
    """Whether the case is in a split that the run selects."""


class SuiteOutline(Struct, frozen=True, kw_only=True):
    cases: tuple[CaseOutline, ...]
    settings: dict[str, str]
    """A digest of each suite-level setting that affects the verdict."""


def build_suite_outline(suite: LoadedSuite) -> SuiteOutline:
    inactive_ids = {case.id for case in suite.other_split_cases}
    settings = {f"gate.{name}": value for name, value in asdict(suite.gate).items()} | suite.shared_config
    return SuiteOutline(
        cases=tuple(_build_case_outline(case, case.id not in inactive_ids) for case in suite.all_cases),
        settings={name: _digest_value(value) for name, value in settings.items()},
    )


def _digest_value(value: Any) -> str:
    return compute_digest(encode_canonical_json(value))


def _build_case_outline(case: Case, is_active: bool) -> CaseOutline:
    requirements = [*case.check_identities, *([case.must_pass] if case.must_pass else [])]
    allowances = {
        # Under a threshold the checks are averaged, so an added check can outweigh a failing one.
        "threshold": case.threshold and (case.threshold, sorted(case.check_identities)),
        "expect_failure": case.expect_failure,
        "allow_truncation": case.allow_truncation,
    }
    return CaseOutline(
        id=case.id,
        inputs_digest=case.inputs_digest,
        requirements=frozenset(map(_digest_value, requirements)),
        allowances=frozenset(_digest_value(item) for item in allowances.items() if item[1]),
        is_active=is_active,
    )


def diff_suite_outlines(base: SuiteOutline, head: SuiteOutline) -> SuiteChanges:
    """List the edits from `base` to `head` that could hide a drop. A renamed case is not an edit."""
    base_keys = {(case.id, case.inputs_digest) for case in base.cases}
    head_by_id = {case.id: case for case in head.cases}
    unmatched_by_inputs: dict[str, list[CaseOutline]] = {}
    for case in reversed(head.cases):
        if (case.id, case.inputs_digest) not in base_keys:
            unmatched_by_inputs.setdefault(case.inputs_digest, []).append(case)
    active_cases = [case for case in base.cases if case.is_active]
    removed, moved, changed_inputs, changed_checks = [], [], [], []
    for old in active_cases:
        new = head_by_id.get(old.id)
        if (new is None or new.inputs_digest != old.inputs_digest) and (
            renamed := unmatched_by_inputs.get(old.inputs_digest)
        ):
            new = renamed.pop()
        if new is None:
            removed.append(old.id)
        elif not new.is_active:
            moved.append(old.id)
        elif new.inputs_digest != old.inputs_digest:
            changed_inputs.append(new.id)
        elif not (old.requirements <= new.requirements and new.allowances <= old.allowances):
            changed_checks.append(new.id)
    return SuiteChanges(
        base_case_count=len(active_cases),
        removed=tuple(removed),
        moved=tuple(moved),
        changed_inputs=tuple(changed_inputs),
        changed_checks=tuple(changed_checks),
        changed_settings=tuple(
            name for name, digest in base.settings.items() if head.settings.get(name, digest) != digest
        ),
    )
