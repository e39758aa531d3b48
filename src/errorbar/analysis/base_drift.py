"""Report that the base of a run against git differs from its trial history."""

from collections.abc import Iterator
from datetime import UTC, datetime

from errorbar.analysis.formatting import format_points
from errorbar.records.gate_decision import GateDecision
from errorbar.records.git_base import GitBase
from errorbar.records.run import Run

_SHORT_COMMIT_LENGTH = 10


def find_drift_decision(run: Run, head_name: str) -> GateDecision | None:
    """Return a decision on a measure of the base that drifted for any outcome of the ungraded trials."""
    decisions = [decision for decision in run.rulings or () if decision.variant == head_name]
    stable_measures = {decision.measure for decision in decisions if decision.base_drift is None}
    return next((decision for decision in decisions if decision.measure not in stable_measures), None)


def describe_base_drift(run: Run, git: GitBase) -> Iterator[str]:
    """Yield the sentences on each base that drifted, with the command that tests the merges since."""
    for head_name, base_name in git.base_names.items():
        decision = find_drift_decision(run, head_name)
        if decision is None or (change := decision.base_drift) is None:
            history = run.history.variants.get(head_name)
            if history and history.decline and history.decline.oldest_commit != git.commit:
                short_commit = history.decline.oldest_commit[:_SHORT_COMMIT_LENGTH]
                yield (
                    f"On {datetime.fromtimestamp(history.decline.detected_s, UTC):%Y-%m-%d}, {base_name} was "
                    f"below its history. To test the merges since {short_commit} together, run "
                    f"'errorbar run --against git:{short_commit}'."
                )
            continue
        direction = "below" if change < 0 else "above"
        finding = (
            f"{base_name} has drifted: its {decision.measure} is {format_points(change)} points "
            f"{direction} its history. This change is not the cause"
        )
        commit = run.history.variants[head_name].oldest_commit
        if commit is None or commit == git.commit:
            yield f"{finding}; a model or a service may have changed."
            continue
        commit = commit[:_SHORT_COMMIT_LENGTH]
        yield (
            f"{finding}; the merges since {commit}, a model or a service are. "
            f"To test those merges together, run 'errorbar run --against git:{commit}'."
        )
