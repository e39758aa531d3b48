"""Build a variant's findings from its tags, classes, named scores, cost, tokens and latency."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from errorbar.analysis.commands import Command
from errorbar.analysis.dependent_repeats import find_dependent_repeats
from errorbar.analysis.formatting import format_name_list, format_percent
from errorbar.analysis.gate_findings import ACCEPT_ADVICE, RECORD_COMMAND, Finding, build_repeat_command
from errorbar.analysis.metric_sampling import get_stored_results
from errorbar.analysis.metric_selection import FIXED_ALPHA_FRACTION, SideSamples, list_metrics
from errorbar.analysis.metric_tests import MetricDesign, run_metric_tests
from errorbar.analysis.pairing import VariantPairing
from errorbar.records.metric_comparison import LIMIT_SETTINGS, MetricComparison, MetricResults
from errorbar.records.run import Run
from errorbar.records.settings import GateSettings

_MAX_SENTENCES = 3


def compare_fixed_metrics(
    pairing: VariantPairing, gate: GateSettings, run: Run | None = None
) -> tuple[MetricResults, float]:
    """Test the metrics on the planned trials of `pairing`. Also return the fraction of α that they used."""
    git = run.compared_git_base if run else None
    base, head = (SideSamples([pair[side] for pair in pairing.shared]) for side in (0, 1))
    metrics = list_metrics(base, head, pairing.measures, gate, git.accepted_metrics if git else ())
    design = MetricDesign(
        base=base,
        head=head,
        alpha=gate.alpha,
        alpha_fraction=FIXED_ALPHA_FRACTION,
        is_same_run=bool(git),
        block_broken=gate.block_broken,
    )
    used_fraction = FIXED_ALPHA_FRACTION if any(metric.can_block for metric in metrics) else 0.0
    return run_metric_tests(metrics, design)[0], used_fraction


def compare_metrics(run: Run, pairing: VariantPairing, gate: GateSettings) -> tuple[MetricResults, float]:
    """Return the results that a sequential gate stored, or else those of `compare_fixed_metrics`."""
    if run.rulings is None or gate.strict:
        results, used_fraction = compare_fixed_metrics(pairing, gate, run)
    else:
        results, used_fraction = get_stored_results(run, pairing.head.name), 0.0
    is_unconfirmed = any(metric.rests_on_constant_repeats for metric in results.metrics)
    if is_unconfirmed and not gate.strict and find_dependent_repeats(run, pairing):
        metrics = [
            replace(metric, verdict="inconclusive", change=None)
            if metric.rests_on_constant_repeats
            else metric
            for metric in results.metrics
        ]
        results = replace(results, metrics=metrics)
    return results, used_fraction


def format_metric_value(metric: MetricComparison, value: float) -> str:
    match metric.kind:
        case "cost":
            decimals = next((count for count in range(2, 12) if abs(value) * 10**count >= 10), 2)
            return f"${value:,.{decimals}f}"
        case "tokens":
            return f"{value:,.0f}"
        case "latency":
            return f"{value:,.0f} ms"
        case "score":
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"
    return format_percent(value)


def format_metric_change(metric: MetricComparison) -> str:
    """Return the values before and after and, for a resource, their ratio."""
    before, after = (format_metric_value(metric, value or 0) for value in (metric.base, metric.head))
    if metric.kind == "score" and before == after:
        before, after = f"{metric.base:.6g}", f"{metric.head:.6g}"
    unit = {"cost": " per trial", "tokens": " per trial", "latency": " median"}.get(metric.kind, "")
    if (ratio := metric.ratio) is None:
        return f"{before} → {after}{unit}"
    ratio_text = f"{ratio:,.1f}" if ratio >= 1.5 else f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"
    return f"{before} → {after}{unit} ({ratio_text}×)"


def describe_metric(metric: MetricComparison) -> str:
    match metric.kind:
        case "suite":
            return f"the {metric.name}"
        case "tag" | "class":
            return f"the {metric.measure} of {metric.kind} {metric.name}"
        case "score":
            return f"the score {metric.label}"
        case "tokens":
            return "token usage"
    return metric.name


def _build_sentence(metric: MetricComparison, predicate: str) -> str:
    subject = describe_metric(metric)
    return f"{subject[0].upper()}{subject[1:]} {predicate}: {format_metric_change(metric)}."


def _describe_limit(metric: MetricComparison) -> str:
    if metric.uses_cost_limit:
        return f"gate.{LIMIT_SETTINGS['cost']} ({metric.limit:g}), which limits tokens if the cost is unknown"
    return f"gate.{LIMIT_SETTINGS[metric.kind]} ({metric.limit:g})"


def _join_sentences(metrics: Sequence[MetricComparison], sentences: Sequence[str]) -> str:
    others = list(dict.fromkeys(metric.id for metric in metrics[_MAX_SENTENCES:]))
    return " ".join(
        [*sentences[:_MAX_SENTENCES], *([f"Also: {format_name_list(others)}."] if others else [])]
    )


def _select_by_verdict(metrics: Sequence[MetricComparison], verdict: str) -> list[MetricComparison]:
    """Return the metrics that have `verdict`: limits first, and then the most significant."""
    selected = (metric for metric in metrics if metric.verdict == verdict)
    return sorted(selected, key=lambda metric: (metric.limit is None, metric.p_value or 0))


def find_metric_regression(metrics: Sequence[MetricComparison]) -> Finding | None:
    regressed = _select_by_verdict(metrics, "regression")
    sentences = [
        _build_sentence(
            metric,
            f"is significantly above {_describe_limit(metric)}"
            if metric.limit
            else f"{'rose' if metric.change == 'increase' else 'fell'} significantly",
        )
        for metric in regressed
    ]
    return Finding("regression", _join_sentences(regressed, sentences)) if regressed else None


def build_metric_findings(metrics: Sequence[MetricComparison], run: Run) -> Iterator[Finding]:
    """Yield a finding for the metrics that regressed, those that are unresolved, and each unknown limit."""
    if regression := find_metric_regression(metrics):
        command = _build_accept_command(_select_by_verdict(metrics, "regression"), run)
        yield replace(regression, advice=ACCEPT_ADVICE, command=command) if command else regression
    unresolved = _select_by_verdict(metrics, "inconclusive")
    if suspects := [metric for metric in unresolved if not metric.missing]:
        sentences = [
            _build_sentence(
                metric,
                f"is above {_describe_limit(metric)}, but not significantly"
                if metric.limit
                else "is worse, with too few independent trials to rule out noise",
            )
            for metric in suspects
        ]
        yield Finding("inconclusive", _join_sentences(suspects, sentences), *_advise_on_sample_size(run))
    for metric in unresolved:
        if metric.missing:
            yield _build_unknown_limit_finding(metric, run)


def _build_accept_command(metrics: Sequence[MetricComparison], run: Run) -> Command:
    if run.compared_git_base:
        ids = dict.fromkeys(metric.id for metric in metrics)
        return (
            "accept",
            *(word for metric_id in ids for word in ("--metric", metric_id)),
            "--reason",
            "TEXT",
        )
    return (*RECORD_COMMAND, "--accept") if run.header.options.against == "baseline" else ()


def _advise_on_sample_size(run: Run) -> tuple[str, Command]:
    more_trials = build_repeat_command(4 * run.header.repeat)
    if run.rulings is None:
        return "Add cases, or run both sides with more trials", more_trials
    if run.header.sampling != "adaptive":
        return "Remove the repeat count, so that the gate chooses it, or raise it", more_trials
    if (max_calls := run.header.gate.max_calls) is not None:
        return "Allow more calls", ("run", "--max-calls", str(4 * max_calls))
    if run.base:
        return "Add cases, and run the gate again", ("run",)
    return "Add cases, or add trials to the baseline on the unchanged system", (*RECORD_COMMAND, "--deepen")


def _build_unknown_limit_finding(metric: MetricComparison, run: Run) -> Finding:
    source = {"cost": "Give the provider a `price` or have it report `cost_usd`"}.get(
        metric.kind, "Have the provider report `usage`" if metric.kind == "tokens" else "Run with --no-cache"
    )
    if metric.missing == "unpaired":
        cause, advice = "the two sides share no case", "Compare the same cases"
    elif metric.missing == "base":
        cause = f"the base has no per-trial {metric.name}"
        advice = source if run.base else "Record the base again on the unchanged system"
    else:
        cause, advice = f"the {'head' if metric.missing == 'head' else 'run'} has no {metric.name}", source
    if run.header.imported and metric.missing != "unpaired":
        advice = f"Use files that have each trial's {metric.name}"
    return Finding(
        "inconclusive",
        f"{_describe_limit(metric)} cannot be checked: {cause}.",
        f"{advice}, or remove the limit. Then run it again",
        ("run",),
    )


def add_suspect_metrics(finding: Finding, metrics: Sequence[MetricComparison], run: Run) -> Finding:
    """Extend a pass with the drops that its sample is too small to settle, the largest first."""
    suspects = sorted(
        (metric for metric in metrics if metric.is_suspect),
        key=lambda metric: -abs((metric.head or 0) - (metric.base or 0)),
    )
    if finding.verdict != "pass" or not suspects:
        return finding
    sentences = [_build_sentence(metric, "may be worse") for metric in suspects]
    advice, command = _advise_on_sample_size(run)
    summary = f"{finding.summary} {_join_sentences(suspects, sentences)}"
    return replace(finding, summary=summary, advice=advice, command=command)


def describe_metric_results(metrics: Sequence[MetricComparison]) -> list[str]:
    """Return the sentences beside any verdict: improvements, and what was not compared or checked."""
    improved = [
        metric
        for metric in metrics
        if metric.is_improvement and not metric.from_history and metric.kind not in ("suite", *LIMIT_SETTINGS)
    ]
    if any(metric.kind == "suite" and metric.is_improvement for metric in metrics):
        improved = [metric for metric in improved if metric.kind != "tag"]
    sentences = [_build_sentence(metric, "improved significantly") for metric in improved]
    missing = [metric.name for metric in metrics if metric.missing and metric.kind in ("score", "macro-F1")]
    is_cost_unchecked = not any(metric.kind == "tokens" and not metric.missing for metric in metrics)
    return [
        *(
            f"{_describe_limit(metric)} was not checked: the provider reports no cost or token usage."
            for metric in metrics
            if is_cost_unchecked
            and metric.limit
            and metric.missing
            and metric.kind == "cost"
            and metric.verdict == "pass"
        ),
        *([_join_sentences(improved, sentences)] if improved else []),
        *([f"Not recorded on both sides, so not compared: {format_name_list(missing)}."] if missing else []),
    ]


def describe_suite_improvement(metrics: Sequence[MetricComparison]) -> str | None:
    sentences = [
        f"The {metric.name} improved significantly."
        for metric in metrics
        if metric.kind == "suite" and metric.is_improvement and not metric.from_history
    ]
    return " ".join(sentences) or None
