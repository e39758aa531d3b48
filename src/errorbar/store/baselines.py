"""Baseline files: sorted outcomes and configuration, one case per line, with no model output.

Cases that are added later go to a new file in the baseline's additions directory. git reports a conflict
when two branches insert lines at one position, and no layout of a single file can prevent that.
"""

import contextlib
import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from errorbar.errors import InputError, StoreError
from errorbar.parsing.conversion import RawValue, convert_value
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.metrics import Column, compress_columns, expand_columns
from errorbar.records.snapshot import UNGRADED, CaseOutcomes, Snapshot, SourceRun, VariantOutcomes
from errorbar.store.atomic_write import check_writable
from errorbar.store.versioned_json import encode_single_line, read_versioned_document, write_document

BASELINE_FORMATS = ("errorbar.baseline.v1", "errorbar.baseline.v2")
BASELINE_SUFFIX = ".baseline.json"

_OutcomeCodes = Annotated[str, Meta(pattern="^[PFE]*$")]


class _BaselineCaseEntry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    trials: Annotated[list[_OutcomeCodes], Meta(min_length=1)]
    """One string of outcome codes for each of the file's runs, without trailing empty strings."""
    fingerprint: str | None = None
    scores: list[Annotated[float, Meta(ge=0, le=1)] | None] | None = None
    split: str | None = None
    recovered: Annotated[int, Meta(ge=0)] = 0
    template_fingerprint: str | None = None
    """Omitted if it equals `fingerprint`."""
    read_vars: dict[str, str | None] | None = None
    """The digest of each var that user code read, or null if the case has no such var outside templates."""
    inputs: str | None = None
    metrics: dict[str, float | Column] | None = None
    anchor: RawValue = None
    """An entry of this type."""


class _BaselineVariantEntry(Struct, forbid_unknown_fields=True):
    config: dict[str, Any]
    cases: dict[str, RawValue]
    harness: dict[str, Any] = {}
    tokens_per_trial: float | None = None
    cost_usd_per_trial: float | None = None


class _BaselineDocument(Struct, forbid_unknown_fields=True):
    format: str
    suite: str
    runs: Annotated[list[SourceRun], Meta(min_length=1)]
    variants: Annotated[dict[str, RawValue], Meta(min_length=1)]


def get_baseline_path(suite: Path) -> Path:
    return suite.with_name(suite.stem + BASELINE_SUFFIX)


def get_additions_directory(path: Path) -> Path:
    return path.with_suffix(".additions")


def _list_addition_files(path: Path) -> list[Path]:
    return sorted(get_additions_directory(path).glob(f"*{BASELINE_SUFFIX}"))


def is_baseline_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.name.endswith(BASELINE_SUFFIX) or b'"errorbar.baseline.' in file.read(200)
    except OSError:
        return False


def read_baseline(path: Path) -> Snapshot:
    """Read the baseline in `path`, with the cases of its additions directory."""
    baseline = _read_file(path)
    additions = [_read_file(file) for file in _list_addition_files(path)]
    return _merge_additions(baseline, additions) if additions else baseline


def _merge_additions(baseline: Snapshot, additions: list[Snapshot]) -> Snapshot:
    """Add the cases of `additions` to `baseline`.

    If two branches recorded one case, the better outcomes are kept, so that a merge cannot lower a reference.
    """
    sources = list(baseline.sources)
    cases = {variant.name: {case.id: case for case in variant.cases} for variant in baseline.variants}
    for addition in additions:
        if addition.suite != baseline.suite or addition.sources[0] in sources:
            continue
        is_used = False
        for variant in addition.variants:
            if (cases_by_id := cases.get(variant.name)) is None:
                continue
            for case in variant.cases:
                if case.id not in cases_by_id or _rank_case(case) > _rank_case(cases_by_id[case.id]):
                    runs = (0,) * len(sources) + case.trial_counts_by_run
                    cases_by_id[case.id], is_used = replace(case, runs=runs), True
        if is_used:
            sources += addition.sources
    seeds = tuple(source.seed for source in sources if source.seed is not None)
    variants = (
        replace(variant, seeds=seeds, cases=tuple(case for _, case in sorted(cases[variant.name].items())))
        for variant in baseline.variants
    )
    return replace(baseline, sources=tuple(sources), variants=tuple(variants))


def _rank_case(case: CaseOutcomes) -> tuple[float, float]:
    graded_count = max(1, case.graded)
    return case.passed / graded_count, sum(case.get_values("score")) / graded_count


def _reject_merge_conflict(path: Path) -> None:
    with contextlib.suppress(OSError):
        if re.search(rb"\n<{7} ", path.read_bytes()):
            name = format_path(path)
            raise InputError(
                f"{name} has a merge conflict: both branches changed its recorded trials. Keep one side "
                f"whole, as in 'git checkout main -- {name}', and record the other side's change again."
            )


def _read_file(path: Path) -> Snapshot:
    _reject_merge_conflict(path)
    document, location = read_versioned_document(path, BASELINE_FORMATS, "a baseline"), SourceLocation(path)
    file = convert_value(document, _BaselineDocument, location)
    variants = []
    seeds = tuple(source.seed for source in file.runs if source.seed is not None)
    for name, entry in file.variants.items():
        variant = convert_value(entry, _BaselineVariantEntry, location.get_child("variants", name))
        cases_location = location.get_child("variants", name, "cases")
        cases = tuple(
            _decode_case(case_id, case, len(file.runs), cases_location)
            for case_id, case in variant.cases.items()
        )
        fields: dict[str, Any] = asdict(variant) | {"cases": cases}
        variants.append(VariantOutcomes(name=name, seeds=seeds, **fields))
    return Snapshot(suite=file.suite, label="baseline", sources=tuple(file.runs), variants=tuple(variants))


def _decode_case(case_id: str, entry: Any, run_count: int, location: SourceLocation) -> CaseOutcomes:
    case = convert_value(entry, _BaselineCaseEntry, location.get_child(case_id))
    outcome_codes = "".join(case.trials)
    is_ungraded = [code == UNGRADED for code in outcome_codes]
    scores_match = case.scores is None or [score is None for score in case.scores] == is_ungraded
    if (
        not outcome_codes
        or len(case.trials) > run_count
        or not scores_match
        or case.recovered > len(outcome_codes)
    ):
        raise location.get_child(case_id).make_error(
            "'trials' is empty, or is inconsistent with 'runs', 'scores' or 'recovered'."
        )
    metrics = expand_columns(case.metrics, len(outcome_codes))
    if any(len(column) != len(outcome_codes) for column in (metrics or {}).values()):
        raise location.get_child(case_id).make_error("'metrics' must have one value for each trial.")
    return CaseOutcomes(
        id=case_id,
        fingerprint=case.fingerprint,
        marks=outcome_codes,
        runs=tuple(map(len, case.trials)),
        scores=None if case.scores is None else tuple(case.scores),
        split=case.split,
        recovered=case.recovered,
        template_fingerprint=case.template_fingerprint or case.fingerprint,
        var_digests={name: value for name, value in (case.read_vars or {}).items() if value},
        read_vars=None if case.read_vars is None else tuple(sorted(case.read_vars)),
        metrics=metrics,
        inputs_digest=case.inputs,
        anchor=None if case.anchor is None else _decode_case(case_id, case.anchor, 1, location),
    )


def write_baseline(baseline: Snapshot, path: Path) -> None:
    """Write all of `baseline` to `path`, and delete the additions that it replaces."""
    _write_file(baseline, path)
    _delete_additions(path)


def write_addition(addition: Snapshot, path: Path) -> Path:
    """Add the cases of `addition` to the baseline in `path`, and return the new file that holds them."""
    file = get_additions_directory(path) / f"{addition.sources[0].run}{BASELINE_SUFFIX}"
    _write_file(addition, file)
    return file


def delete_baseline(path: Path) -> None:
    path.unlink()
    _delete_additions(path)


def _delete_additions(path: Path) -> None:
    for file in _list_addition_files(path):
        try:
            file.unlink()
        except OSError as error:
            raise StoreError(f"cannot delete {format_path(file)}: {error.strerror}.") from None
    with contextlib.suppress(OSError):
        get_additions_directory(path).rmdir()


def _write_file(baseline: Snapshot, path: Path) -> None:
    """Write `baseline` in the oldest format that supports every source.

    A no-op update therefore leaves the file byte-identical.
    """
    version = max(source.format_version for source in baseline.sources)
    variants = {
        variant.name: {
            "config": dict(sorted(variant.config.items())),
            "harness": encode_single_line(variant.harness),
            "tokens_per_trial": variant.tokens_per_trial,
            "cost_usd_per_trial": variant.cost_usd_per_trial,
            "cases": {
                case.id: encode_single_line(_encode_case(case, version))
                for case in sorted(variant.cases, key=lambda case: case.id)
            },
        }
        for variant in sorted(baseline.variants, key=lambda variant: variant.name)
    }
    runs = [encode_single_line(source) for source in baseline.sources]
    file_format = BASELINE_FORMATS[version - 1]
    write_document({"format": file_format, "suite": baseline.suite, "runs": runs, "variants": variants}, path)


def check_replaceable(path: Path) -> None:
    check_writable(path, atomic=True)
    if path.exists() and not is_baseline_file(path):
        raise InputError(f"{format_path(path)} exists and is not a baseline. Name another file.")
    # A corrupt file is replaced without a comparison, which would discard both sides' outcomes.
    _reject_merge_conflict(path)


def _encode_case(case: CaseOutcomes, version: int) -> _BaselineCaseEntry:
    trials = [case.marks[start:end] for start, end in pairwise([0, *accumulate(case.trial_counts_by_run)])]
    while not trials[-1]:
        trials.pop()
    entry = _BaselineCaseEntry(trials, case.fingerprint, None if case.scores is None else list(case.scores))
    if version > 1:
        entry.split, entry.recovered = case.split, case.recovered
        entry.metrics = compress_columns(case.metrics)
        entry.inputs, entry.anchor = case.inputs_digest, case.anchor and _encode_case(case.anchor, version)
        if case.template_fingerprint and case.read_vars is not None:
            entry.read_vars = {name: (case.var_digests or {}).get(name) for name in case.read_vars}
            if case.template_fingerprint != case.fingerprint:
                entry.template_fingerprint = case.template_fingerprint
    return entry
