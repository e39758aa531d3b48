"""Explain a regression of the system that the baseline recorded, which no change can have caused."""

from errorbar.records.snapshot import Snapshot, UnchangedSystem
lazy from errorbar.analysis.replacement import compare_baselines


def explain_unchanged_regression(system: UnchangedSystem) -> str | None:
    """Return the causes of a regression of `system`, and the command that distinguishes them."""
    if not (system.regression_count or system.is_verified):
        return None
    subject = (
        "This is the system that the baseline recorded"
        if system.is_verified
        else "This system has the baseline's settings (its code is not tracked in git)"
    )
    causes = "the baseline is unrepresentative, or the provider or deployed service has drifted"
    diagnosis = (
        f"{subject}, and it has failed {system.regression_count + 1} of its last "
        f"{system.run_count + 1} gates. "
        f"{'Either' if system.is_verified else 'If the code is unchanged, either'} {causes}."
        if system.regression_count
        else f"{subject}, so this may be a false positive. If it recurs, {causes}."
    )
    command = "errorbar baseline record --deepen" if system.is_verified else "errorbar baseline record"
    return (
        f"{diagnosis} To find out which, run '{command}'. It corrects an unrepresentative baseline, "
        "and changes nothing if its trials show a significant drift."
    )


def describe_pooled_trials(old: Snapshot, recorded: Snapshot, alpha: float) -> str:
    """State what `recorded`, new trials of the system of `old` that prove no drift, show about `old`."""
    if drops := compare_baselines(old, recorded, alpha).drops:
        return (
            f"The new trials are worse than the old ones. {drops[0]} An unrepresentative baseline "
            "explains a gap of that size, though a small drift is not ruled out. Both sets are pooled."
        )
    return "The new trials show no drift, and are pooled. That corrects an unrepresentative baseline."
