"""Select the runs that form a baseline, and pool their outcomes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.gate_findings import is_reliable
from errorbar.analysis.pairing import diff_settings, pair_cases
from errorbar.analysis.sampling import compute_baseline_totals
from errorbar.analysis.snapshots import merge_read_vars
from errorbar.errors import InputError
from errorbar.records.comparison import BaselineChange
from errorbar.records.metrics import concatenate_columns
from errorbar.records.run import RunHeader
from errorbar.records.snapshot import CaseOutcomes, Snapshot, SourceRun, VariantOutcomes
lazy from errorbar.analysis.replacement import compare_baselines

# False positive rates of the tests for a changed system: on the runs' means, and on a single case.
_RUN_CHANGE_ALPHA = 0.001
_CASE_CHANGE_ALPHA = 0.01

PoolingConflict = Literal["system", "code", "run", "replayed", "seed"]


def get_pooling_conflict(old: SourceRun, new: SourceRun, versioned: bool) -> PoolingConflict | None:
    """Return why `new` cannot be pooled with `old`, or `None` if it has fresh trials of the same system.

    Pooling despite a conflict could absorb a regression into the baseline, or count a trial twice.
    """
    conflicts: dict[PoolingConflict, bool] = {
        "system": old.system != new.system,
        "code": not versioned
        and old != new
        and (old.origin.code is None or old.origin.code != new.origin.code),
        "run": old.run == new.run,
        "replayed": new.replayed or (old.replayed and new.run < old.run),
        "seed": new.seed is not None and new.seed == old.seed,
    }
    return next((conflict for conflict, applies in conflicts.items() if applies), None)


def is_versioned(configs: Iterable[Mapping[str, Any]]) -> bool:
    return all("version" in config for config in configs)


def check_poolable(
    baseline: Snapshot, addition: Snapshot, is_same_system: Callable[[SourceRun], bool]
) -> None:
    """Raise `InputError` unless `addition` can be pooled with every run of `baseline`.

    `is_same_system` returns whether a run of `baseline` is known to have tested the system of `addition`.
    """
    (new,) = addition.sources
    for old in baseline.sources:
        is_same = is_same_system(old)
        if conflict := get_pooling_conflict(
            replace(old, system=new.system) if is_same else old, new, is_same
        ):
            configs = (
                {variant.name: variant.config for variant in side.variants} for side in (baseline, addition)
            )
            differing = ", ".join(setting.name for setting in diff_settings(*configs)[:5])
            messages = {
                "system": f"the configuration differs ({differing or f'in the run {old.run}'})",
                "code": "the code is not known to be the same. That requires the same tracked files in git, "
                "apart from documents such as the README, or a 'version' on every provider",
                "run": f"the run {new.run} is already in the baseline",
                "replayed": "one of the runs replayed cached responses, which may be the other's",
                "seed": f"both runs have the seed {new.seed}, and would repeat each other",
            }
            raise InputError(
                f"cannot pool with the baseline: {messages[conflict]}. To replace the baseline: "
                "errorbar baseline record"
            )


def has_heterogeneous_runs(baseline: Snapshot) -> bool:
    """Return whether the runs of `baseline` differ significantly, as after an unannounced model update.

    Pooling them would lower the baseline, and the change would be treated as between-run noise.
    """
    for variant in baseline.variants:
        graded = [case for case in variant.cases if case.graded]
        noise = (
            compute_baseline_totals(graded, "score" if variant.scored else "pass rate").run_noise
            if graded
            else None
        )
        if noise and noise.p_value < _RUN_CHANGE_ALPHA:
            return True
    return False


def detect_system_change(baseline: Snapshot, addition: Snapshot) -> str | None:
    """Describe any outcomes that show `addition` to be a different system from `baseline`."""
    before = {variant.name: variant for variant in baseline.variants}
    pairs = [
        (old, new)
        for variant in addition.variants
        if variant.name in before
        for old, new in pair_cases(before[variant.name], variant).shared
        if old.graded and new.graded
    ]
    if not pairs:
        return None
    if has_heterogeneous_runs(pool_snapshots(baseline, addition)):
        return "The runs differ by far more than their trials explain."
    table = zip(*((old.passed, old.graded, new.passed, new.graded) for old, new in pairs), strict=True)
    p_values = stats.fisher_worse(*table) * len(pairs)
    broken = list(
        dict.fromkeys(new.id for (_, new), p in zip(pairs, p_values, strict=True) if p <= _CASE_CHANGE_ALPHA)
    )
    return (
        f"{format_count(len(broken), 'case')} broke between the runs: {format_name_list(broken)}."
        if broken
        else None
    )


def find_cases_failing_since_edit(baseline: Snapshot, addition: Snapshot) -> list[str]:
    """Return the ids of the edited cases that were reliable and never pass in `addition`.

    The list is empty if `addition` has the same code and configuration as `baseline`.
    """
    (new,), old = addition.sources, baseline.sources[0]
    if old.origin.code and (old.origin.code, old.system) == (new.origin.code, new.system):
        return []
    before = {variant.name: variant for variant in baseline.variants}
    edited = (
        pair for variant in addition.variants for pair in pair_cases(before[variant.name], variant).edited
    )
    return list(dict.fromkeys(head.id for base, head in edited if is_reliable(base) and not head.passed))


def pool_snapshots(baseline: Snapshot, addition: Snapshot) -> Snapshot:
    """Return `baseline` with the trials of `addition` appended. An edited case loses its earlier trials."""
    run_count = len(baseline.sources)
    before = {variant.name: variant for variant in baseline.variants}
    variants = []
    for variant in addition.variants:
        old = before.pop(variant.name, replace(variant, cases=()))
        pairing = pair_cases(old, variant)
        cases = {case.id: case for case in old.cases if case.id in pairing.removed}
        earlier = {head.id: base for base, head in pairing.shared}
        cases |= {
            case.id: _pool_case_outcomes(earlier.get(case.id), case, run_count) for case in variant.cases
        }
        variants.append(replace(old, cases=tuple(cases.values())))
    return _prune_unused_sources(
        replace(baseline, sources=baseline.sources + addition.sources, variants=(*variants, *before.values()))
    )


def replace_cases(baseline: Snapshot, recorded: Snapshot) -> Snapshot:
    """Return `baseline` with the cases of `recorded` instead of any that have the same ids.

    A variant keeps its configuration, which describes the system that the gate compares with, unless it keeps
    no case.
    """
    run_count, recorded_variants = len(baseline.sources), {side.name: side for side in recorded.variants}
    variants = []
    for variant in baseline.variants:
        new = recorded_variants.get(variant.name) or replace(variant, cases=())
        cases = {case.id: _pool_case_outcomes(None, case, run_count) for case in new.cases}
        kept = [case for case in variant.cases if case.id not in cases]
        variants.append(replace(variant if kept else new, cases=(*kept, *cases.values())))
    return _prune_unused_sources(
        replace(baseline, sources=baseline.sources + recorded.sources, variants=tuple(variants))
    )


def split_added_cases(old: Snapshot, new: Snapshot) -> tuple[Snapshot, Snapshot | None]:
    """Return `new` without its last run, and that run, if it has only cases that `old` lacks."""
    index = len(new.sources) - 1
    added_ids = {
        case.id for side in new.variants for case in side.cases if any(case.trial_counts_by_run[index:])
    }
    if not index or new.sources[index] in old.sources or added_ids & get_case_ids(old):
        return new, None
    kept = _prune_unused_sources(filter_cases(new, get_case_ids(new) - added_ids))
    return kept, _prune_unused_sources(filter_cases(new, added_ids))


def get_case_ids(baseline: Snapshot) -> set[str]:
    return {case.id for variant in baseline.variants for case in variant.cases}


def select_current_cases(baseline: Snapshot, suite: Snapshot) -> tuple[Snapshot, list[str]]:
    """Return the cases of `baseline` that `suite` still has, under their current ids, and the missing ids."""
    before = {variant.name: variant for variant in baseline.variants}
    variants = []
    missing_ids: dict[str, None] = {}
    for variant in suite.variants:
        if variant.name not in before:
            raise InputError(
                f"the baseline has no variant {variant.name!r}. To replace the baseline: "
                "errorbar baseline record"
            )
        pairing = pair_cases(before[variant.name], variant)
        missing_ids |= dict.fromkeys([head.id for _, head in pairing.edited] + pairing.added)
        variants.append(
            replace(
                pairing.base,
                cases=tuple(replace(base, id=head.id, split=head.split) for base, head in pairing.shared),
            )
        )
    # A case is recorded for all variants at once, so no variant may keep older trials of a missing case.
    kept = (
        replace(side, cases=tuple(case for case in side.cases if case.id not in missing_ids))
        for side in variants
    )
    return replace(baseline, variants=tuple(kept)), list(missing_ids)


def _pool_case_outcomes(old: CaseOutcomes | None, new: CaseOutcomes, previous_run_count: int) -> CaseOutcomes:
    old = old or replace(new, marks="", scores=None, metrics=None, runs=None, recovered=0)
    scored = old.scores is not None or new.scores is not None
    return replace(
        new,
        marks=old.marks + new.marks,
        recovered=old.recovered + new.recovered,
        read_vars=merge_read_vars([old.read_vars, new.read_vars]),
        scores=old.get_trial_values("score") + new.get_trial_values("score") if scored else None,
        metrics=concatenate_columns(old.metrics, len(old.marks), new.metrics, len(new.marks)),
        runs=(
            *old.trial_counts_by_run,
            *[0] * (previous_run_count - len(old.trial_counts_by_run)),
            len(new.marks),
        ),
    )


def _prune_unused_sources(baseline: Snapshot) -> Snapshot:
    """Return `baseline` without the source runs that contribute no trial."""
    cases = (case for variant in baseline.variants for case in variant.cases)
    used = sorted(
        {
            source_index
            for case in cases
            for source_index, trials in enumerate(case.trial_counts_by_run)
            if trials
        }
    )

    def reindex_runs(variant: VariantOutcomes) -> VariantOutcomes:
        counts_by_case = (
            (
                case,
                tuple(
                    case.trial_counts_by_run[index] for index in used if index < len(case.trial_counts_by_run)
                ),
            )
            for case in variant.cases
        )
        return replace(variant, cases=tuple(replace(case, runs=runs) for case, runs in counts_by_case))

    sources = tuple(baseline.sources[source_index] for source_index in used)
    return replace(baseline, sources=sources, variants=tuple(map(reindex_runs, baseline.variants)))


MAX_POOLED_RUNS = 20
MIN_BASELINE_TRIALS = 4
"""With fewer baseline trials per case, the test of a single case cannot be significant."""

PoolRole = Literal["joins", "leads", "restarts"]
"""A run only adds trials ("joins"), can also define the system ("leads"), or starts a new pool."""


class PoolCandidate(NamedTuple):
    """A run that may be pooled into a branch's baseline."""

    source: SourceRun
    trials: int
    role: PoolRole


def get_pool_role(header: RunHeader) -> PoolRole:
    if header.options.recording and header.options.recording.mode == "replace":
        return "restarts"
    # A baseline with too few trials makes later gates inconclusive, and those runs would never replace it.
    has_too_few_trials = (
        header.options.against is not None and header.repeat < MIN_BASELINE_TRIALS and not header.gate.strict
    )
    return "joins" if has_too_few_trials else "leads"


def select_reference_run(
    candidates: Sequence[PoolCandidate], compare_runs: Callable[[str, str], BaselineChange]
) -> tuple[SourceRun | None, list[PoolCandidate]]:
    """Return the run that defines a branch's baseline, and the candidates that may be pooled with it.

    `candidates` are newest first. `compare_runs` takes the ids of an older and a newer run. Runs are
    processed in commit order, so that a rerun of an old commit's job does not become the reference run.
    """
    commits = [candidate.source.origin.commit or candidate.source.run for candidate in candidates]
    commit_ages = {commit: index for index, commit in enumerate(commits)}
    order = sorted(range(len(candidates)), key=lambda index: (commit_ages[commits[index]], index))
    leading = [index for index in order if candidates[index].role != "joins"]
    if not leading:
        return None, []
    start = next((index for index in leading if candidates[index].role == "restarts"), leading[-1])
    anchor = reference_run = candidates[start].source
    eligible = dict(enumerate(candidates))
    for index in reversed(leading[: leading.index(start)]):
        source = candidates[index].source
        # The run's own gate may have had any reference. The anchor keeps small drops from accumulating.
        change = compare_runs(reference_run.run, source.run)
        if change.drops or compare_runs(anchor.run, source.run).drops:
            del eligible[index]
        elif change.fewer_trials:
            eligible[index] = candidates[index]._replace(role="joins")
        else:
            reference_run = source
    return reference_run, list(eligible.values())


def select_pool_members(
    candidates: Sequence[PoolCandidate], reference_run: SourceRun, versioned: bool
) -> list[PoolCandidate]:
    """Return the largest pool by trial count that is known to match the reference run's system, newest first.

    `versioned` is whether every provider of that system declares a version.
    """
    same_system = [
        candidate
        for candidate in candidates
        if get_pooling_conflict(candidate.source, reference_run, versioned) not in ("system", "code")
    ]
    restart = next(
        (index for index, candidate in enumerate(same_system) if candidate.role == "restarts"),
        len(same_system),
    )
    same_system = same_system[: restart + 1]
    fresh = _deduplicate_by_seed([candidate for candidate in same_system if not candidate.source.replayed])
    # Gated runs with few trials must not displace larger runs from the pool.
    fresh.sort(key=lambda candidate: candidate.role == "joins")
    # A replayed run may hold any earlier run's answers, so it pools only with the fresh runs after it.
    replayed = [candidate for candidate in same_system if candidate.source.replayed]
    starts = [[], [max(replayed, key=lambda candidate: candidate.trials)]] if replayed else [[]]
    pools = [_extend_pool(start, fresh, versioned) for start in starts]
    largest = max(pools, key=lambda pool: sum(candidate.trials for candidate in pool))
    return [candidate for candidate in same_system if candidate in largest]


def _deduplicate_by_seed(runs: list[PoolCandidate]) -> list[PoolCandidate]:
    largest = {
        candidate.source.seed: candidate
        for candidate in sorted(runs, key=lambda candidate: (candidate.trials, candidate.source.run))
    }
    return [
        candidate
        for candidate in runs
        if candidate.source.seed is None or candidate is largest[candidate.source.seed]
    ]


def _extend_pool(
    initial_members: list[PoolCandidate], fresh: list[PoolCandidate], versioned: bool
) -> list[PoolCandidate]:
    pool = list(initial_members)
    for candidate in fresh:
        if len(pool) == MAX_POOLED_RUNS:
            break
        if not any(get_pooling_conflict(member.source, candidate.source, versioned) for member in pool):
            pool.append(candidate)
    return pool


def select_consistent_members(
    members: Sequence[Snapshot], reference_run: Snapshot, supplementary_run_ids: Collection[str], alpha: float
) -> list[Snapshot]:
    """Return `members` without the runs that precede an undeclared change, such as a model update.

    `supplementary_run_ids` are the members that cannot form a baseline alone. They are excluded if together
    they differ from the others, or are significantly worse at the level `alpha`.
    """
    retained = list(members)
    if supplementary := [member for member in retained if member.sources[0].run in supplementary_run_ids]:
        primary = [member for member in retained if member.sources[0].run not in supplementary_run_ids] or [
            reference_run
        ]
        if (
            has_heterogeneous_runs(build_branch_baseline(retained, reference_run))
            or compare_baselines(
                build_branch_baseline(primary, reference_run),
                build_branch_baseline(supplementary, reference_run),
                alpha,
            ).drops
        ):
            retained = primary
    while len(retained) > 1 and has_heterogeneous_runs(build_branch_baseline(retained, reference_run)):
        retained.pop()
    return retained


def build_branch_baseline(members: Sequence[Snapshot], reference_run: Snapshot) -> Snapshot:
    """Pool the trials of `members` for the cases of `reference_run`, as that run defines them."""
    baseline = reduce(pool_snapshots, [select_current_cases(member, reference_run)[0] for member in members])
    # A reference run outside the pool still supplies the cases that were added or edited since.
    missing_ids = set(select_current_cases(baseline, reference_run)[1])
    return pool_snapshots(baseline, filter_cases(reference_run, missing_ids)) if missing_ids else baseline


def filter_cases(snapshot: Snapshot, case_ids: set[str]) -> Snapshot:
    variants = (
        replace(variant, cases=tuple(case for case in variant.cases if case.id in case_ids))
        for variant in snapshot.variants
    )
    return replace(snapshot, variants=tuple(variants))
