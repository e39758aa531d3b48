"""Describe how a comparison was produced, and whether independent reruns replicate it."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from errorbar import stats
from errorbar.analysis.formatting import (
    format_count,
    format_name_list,
    format_percent,
    format_signed_points,
    format_threshold,
)
from errorbar.analysis.pairing import VariantPairing, diff_settings, pair_cases
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.comparison import Comparison, Provenance, SideProvenance, SupportedAction
from errorbar.records.estimates import Estimate
from errorbar.records.run import TRACES_TOOL, Run, RunHeader
from errorbar.records.settings import TrialReducer
from errorbar.records.snapshot import UNGRADED, Snapshot, VariantOutcomes

HARNESS_SETTINGS = (
    "concurrency",
    "timeout_s",
    "retries",
    "resource_floor",
    "resource_ceiling",
    "isolation",
    "tool",
    "served_model",
)

# These are derived from other settings or locate saved answers, so they do not count as changes.
_DERIVED_SETTINGS = ("answers", "api_version")


class ReplicationStatus(Struct, frozen=True):
    """The result of the independent reruns of a comparison, if there are any."""

    reproduced: bool | None = None
    description: str = "none yet"
    command: str | None = None
    deltas: list[Estimate] = []


def build_provenance(
    comparison: Comparison,
    pairing: VariantPairing,
    base: Snapshot,
    head: RunHeader,
    reducer: TrialReducer,
    replication: ReplicationStatus,
) -> Provenance:
    before, after = _build_side_provenance(pairing.base), _build_side_provenance(pairing.head)
    # An imported file has no filter flag, so filtering is inferred from its missing cases.
    lacks_cases = (
        pairing.head.imported and bool(pairing.shared) and len(pairing.removed) > len(pairing.base.cases) / 10
    )
    filtered = head.filtered or base.filtered or lacks_cases
    supports, next_step = _recommend_next_step(
        comparison, filtered, head.holdout_spent, before.errored + after.errored > 0, replication
    )
    if head.tool == TRACES_TOOL and comparison.verdict == "regression":
        next_step = "Turn the failures into cases: errorbar traces cases"
    elif head.tool == TRACES_TOOL and supports in ("more cases", "rerun"):
        supports, next_step = (
            "no claim",
            "The later period is better. A change in traffic can cause that too.",
        )
    scope = "on these cases" if pairing.shared else "on cases like these"
    return Provenance(
        base=before,
        head=after,
        reducer=str(reducer),
        k_counts="independent trials of one case" if reducer.sign else "no k: a case's trials are averaged",
        interval=f"{format_threshold(round(comparison.confidence, 4))} {scope}, {comparison.delta.method}",
        design=f"{comparison.design}, clustered" if comparison.clustered else comparison.design,
        method=comparison.method,
        split=_format_splits(pairing.head),
        filtered=filtered,
        holdout_spent=head.holdout_spent,
        tokens_ratio=_compute_ratio(after.tokens_per_trial, before.tokens_per_trial),
        cost_ratio=_compute_ratio(after.cost_usd_per_trial, before.cost_usd_per_trial),
        cautions=list(_generate_warnings(comparison, before, after)),
        reproduced=replication.reproduced,
        rerun=replication.description,
        rerun_deltas=replication.deltas,
        supports=supports,
        next_step=next_step,
        command=replication.command if supports == "rerun" else None,
    )


def _build_side_provenance(side: VariantOutcomes) -> SideProvenance:
    return SideProvenance(
        cases=len(side.cases),
        trials=sum(len(case.marks + case.reruns) for case in side.cases),
        errored=sum((case.marks + case.reruns).count(UNGRADED) for case in side.cases),
        seeds=list(side.seeds) or None,
        harness=dict.fromkeys(HARNESS_SETTINGS) | side.harness,
        tokens_per_trial=side.tokens_per_trial,
        cost_usd_per_trial=side.cost_usd_per_trial,
    )


def _format_splits(side: VariantOutcomes) -> str | None:
    splits = {case.split for case in side.cases}
    return None if splits == {None} else ", ".join(sorted(split or "unassigned" for split in splits))


def _compute_ratio(head: float | None, base: float | None) -> float | None:
    return head / base if head is not None and base else None


def _generate_warnings(comparison: Comparison, base: SideProvenance, head: SideProvenance) -> Iterator[str]:
    changed = [setting.name for setting in comparison.changed if setting.name not in _DERIVED_SETTINGS]
    if len(changed) > 1:
        names = format_name_list(changed, 5)
        yield f"Several settings changed ({names}), so a difference cannot be attributed to one of them."
    same_model = "model" not in changed
    differing = [
        f"{name} {old} → {new}"
        for name, old in base.harness.items()
        if None not in (old, new := head.harness.get(name))
        and old != new
        and (same_model or name != "served_model")
    ]
    if differing:
        yield f"The harness differs between the sides: {format_name_list(differing, 5)}."
    if base.trials and head.trials and base.errored + head.errored:
        errors = stats.newcombe(base.errored, base.trials, head.errored, head.trials)
        if errors.estimate:
            rates = (
                f"{format_percent(base.errored / base.trials)} → {format_percent(head.errored / head.trials)}"
            )
            significance = "significant" if errors.p_value <= 0.05 else "not significant"
            yield f"The fraction of ungraded trials changed: {rates} ({significance})."


def _recommend_next_step(
    comparison: Comparison,
    filtered: bool,
    holdout_spent: bool,
    has_errors: bool,
    replication: ReplicationStatus,
) -> tuple[SupportedAction, str]:
    if comparison.verdict == "error":
        return "fixing errors", "Grade the missing trials before drawing any conclusion."
    if filtered:
        return "a full run", "This is a filtered subset of the suite. Run every case before you decide."
    if comparison.verdict == "regression":
        return "holding back", "The head is worse on these cases. Do not merge the change."
    if comparison.verdict != "pass":
        return "no claim", "Resolve the inconclusive verdict before you decide."
    if comparison.delta.low <= 0:
        return "no claim", "Neither side is significantly better."
    if not comparison.better and comparison.on_new_cases.delta.low > 0 and has_errors:
        return "fixing errors", "The improvement depends on ungraded trials. Fix the errors first."
    if not comparison.better:
        unit = "clusters" if comparison.on_new_clusters else "cases"
        return "more cases", f"The head is better on these cases. Add {unit} to show that it generalizes."
    if holdout_spent:
        return "more cases", "The head is better on a holdout that was already spent. Test new cases."
    if replication.reproduced is None:
        return (
            "rerun",
            "The head is better. Confirm that with an independent rerun before you ship it.",
        )
    if replication.reproduced:
        return "ship", "The head is better, and that reproduced on an independent rerun. It is ready to ship."
    return "no claim", "The improvement did not reproduce on an independent rerun."


def find_rerun_dependence(original: Run, variant: str, rerun: Run, rerun_variant: str) -> str | None:
    """Return why `rerun` is not an independent rerun of `variant` in `original`, or `None` if it is."""
    before, after = (
        next(side for side in build_snapshot(run).variants if side.name == name)
        for run, name in ((original, variant), (rerun, rerun_variant))
    )
    if differing := diff_settings(before.config, after.config, stated_only=bool(original.header.imported)):
        return f"its {differing[0].name} differs"
    if any(result.replayed or result.judge_replays for result in rerun.count_results(rerun_variant)):
        return "it replayed cached replies"
    if set(before.seeds) & set(after.seeds):
        return "it used the same seed"
    pairing = pair_cases(before, after, by_content=original.header.tool == rerun.header.tool)
    if missing_count := len(pairing.removed) + len(pairing.edited):
        return f"it lacks {format_count(missing_count, 'case')} of the first"
    # An imported table has no timestamp, so only different outcomes can show that it is not a copy.
    same_time = original.header.started == rerun.header.started and (
        original.header.imported or original.header.id == rerun.header.id
    )
    same_outcomes = all(
        sorted(old.get_values("score")) == sorted(new.get_values("score")) for old, new in pairing.shared
    )
    return "it is the same run, or a copy" if same_time and same_outcomes else None


def summarize_replications(
    repeats: Sequence[tuple[Comparison, bool]], command: str | None
) -> ReplicationStatus:
    """Summarize `repeats`: each rerun's comparison, and whether its base was rerun too.

    The improvement is reproduced only if every finished rerun shows it.
    """
    finished = [(repeat, reran_base) for repeat, reran_base in repeats if repeat.verdict != "error"]
    if not finished:
        return ReplicationStatus(None, "none has finished" if repeats else "none yet", command)
    reproduced_count = sum(repeat.better for repeat, _ in finished)
    changes = ", ".join(format_signed_points(repeat.delta.estimate or 0) for repeat, _ in finished)
    sides = (
        "both sides" if all(reran_base for _, reran_base in finished) else "the head, against the same base"
    )
    description = (
        f"better in {reproduced_count} of {format_count(len(finished), 'independent rerun')} of "
        f"{sides} ({changes} "
        "points)"
    )
    return ReplicationStatus(
        reproduced_count == len(finished), description, command, [repeat.delta for repeat, _ in finished]
    )
