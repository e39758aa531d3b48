"""Selection of the runs that are pooled into a branch's baseline."""

import pytest

from errorbar.analysis.pooling import (
    MAX_POOLED_RUNS,
    PoolCandidate,
    build_branch_baseline,
    select_consistent_members,
    select_pool_members,
    select_reference_run,
)
from errorbar.records.comparison import BaselineChange
from errorbar.records.snapshot import CaseOutcomes, Origin, Snapshot, SourceRun, VariantOutcomes


def create_source(number, system="s", code="c", commit=None, **fields):
    return SourceRun(
        run=f"{number:03}", started="", system=system, origin=Origin(code=code, commit=commit), **fields
    )


def select_member_numbers(*oldest_first, versioned=False):
    def create_candidate(number, trials, role="leads", **fields):
        return PoolCandidate(create_source(number, **fields), trials, role)

    runs = [create_candidate(n, trials, **fields) for n, (trials, fields) in enumerate(oldest_first)][::-1]
    reference_run, runs = select_reference_run(
        runs, lambda *_: BaselineChange(variants=[], drops=[], fewer_trials=False)
    )
    return [int(member.source.run) for member in select_pool_members(runs, reference_run, versioned)]


@pytest.mark.parametrize(
    ("runs", "members"),
    [
        ([(10, {}), (1, {}), (1, {})], [2, 1, 0]),
        ([(10, {}), (1, {"system": "new"})], [1]),
        ([(10, {}), (1, {"code": "new"})], [1]),
        ([(10, {}), (1, {"code": "reverted"}), (1, {})], [2, 0]),
        ([(10, {"code": None}), (1, {"code": None})], [1]),
        ([(10, {}), (1, {"replayed": True})], [0]),
        ([(1, {}), (10, {"replayed": True}), (1, {})], [2, 1]),
        ([(5, {"replayed": True}), (10, {"replayed": True}), (1, {"replayed": True})], [1]),
        ([(10, {"seed": 1}), (1, {"seed": 1}), (1, {"seed": 2})], [2, 0]),
        ([(10, {}), (1, {"role": "joins"}), (1, {"role": "joins", "code": "new"})], [1, 0]),
        ([(10, {}), (10, {"role": "restarts"}), (1, {})], [2, 1]),
        ([(5, {"commit": "a"}), (5, {"commit": "b", "code": "b"}), (5, {"commit": "a"})], [1]),
        ([(10, {})] + [(1, {"role": "joins"})] * 30, [*range(30, 11, -1), 0]),
    ],
)
def test_pool_excludes_duplicate_trials_and_other_systems(runs, members):
    assert select_member_numbers(*runs) == members


def test_declared_version_pools_across_commits_up_to_the_run_limit():
    assert (
        select_member_numbers(*[(1, {"code": str(n)}) for n in range(30)], versioned=True)
        == list(range(29, 9, -1))[:MAX_POOLED_RUNS]
    )


def create_snapshot(number, **cases):
    case_outcomes = tuple(
        CaseOutcomes(id=name, fingerprint=fingerprint, marks=outcome_codes)
        for name, (fingerprint, outcome_codes) in cases.items()
    )
    variant = VariantOutcomes(name="v", config={}, cases=case_outcomes)
    return Snapshot(suite="s", label="", sources=(create_source(number),), variants=(variant,))


@pytest.mark.parametrize("newest_is_member", [True, False])
def test_baseline_has_reference_run_cases_and_resets_edited_ones(newest_is_member):
    old = create_snapshot(0, kept=("k", "PP"), edited=("e", "PP"), removed=("g", "PP"), before=("r", "PP"))
    new = create_snapshot(1, kept=("k", "F"), edited=("E", "F"), added=("a", "F"), renamed=("r", "F"))
    (variant,) = build_branch_baseline([new, old] if newest_is_member else [old], new).variants
    pooled = "FPP" if newest_is_member else "PP"
    outcome_codes = {case.id: case.marks for case in variant.cases}
    assert outcome_codes == {"kept": pooled, "renamed": pooled, "edited": "F", "added": "F"}


def test_runs_before_an_undeclared_change_are_excluded_from_the_pool():
    def create_run(number, broken):
        return create_snapshot(
            number, **{f"c{n}": (str(n), ("F" if n < broken else "P") * 5) for n in range(30)}
        )

    runs = [create_run(3, 8), create_run(2, 8), create_run(1, 0), create_run(0, 0)]
    assert select_consistent_members(runs, runs[0], (), 0.05) == runs[:2]
    assert select_consistent_members(runs[2:], runs[2], (), 0.05) == runs[2:]
    assert select_consistent_members(runs[1:], runs[2], {"002"}, 0.05) == runs[2:]
