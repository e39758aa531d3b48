"""Compare two sets of results, and rerun a comparison to test whether it replicates."""

import os
import secrets
import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from errorbar.analysis import (
    ReplicationStatus,
    build_report,
    build_snapshot,
    find_rerun_dependence,
    summarize_replications,
)
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import restrict_to_splits
from errorbar.operations.preparation import prepare_run
from errorbar.operations.running import execute_run
from errorbar.operations.sources import (
    BASELINE,
    ResultsSource,
    StrPath,
    open_results,
    open_snapshot,
    pin_reference,
    read_concluded_run,
    split_reference,
)
from errorbar.operations.system_fingerprint import has_code_changed
from errorbar.records.comparison import Comparison
from errorbar.records.ledger import HOLDOUT
from errorbar.records.report import Report
from errorbar.records.run import Run
from errorbar.records.settings import GateSettings, RunOptions, StatisticalMethods
from errorbar.records.snapshot import Snapshot
from errorbar.store import LATEST, StateDirectory
from errorbar.suite import find_suite, load_cases
lazy from errorbar.importers import ReadOptions


def diff_results(
    base: ResultsSource,
    head: ResultsSource,
    options: RunOptions | None = None,
    *,
    suite: StrPath | None = None,
    read_options: ReadOptions | None = None,
    methods: StatisticalMethods | None = None,
    rerun: tuple[ResultsSource, ResultsSource] | None = None,
) -> Report:
    """Test whether `head` is worse than `base`. `rerun` holds an independent replication of each."""
    read_options = read_options or ReadOptions()
    baseline, head_run = open_snapshot(base, suite, read_options), open_results(head, suite, read_options)
    is_suite_baseline = isinstance(base, str) and split_reference(base)[0] == BASELINE
    if is_suite_baseline and not head_run.header.imported and any(case.split for case in head_run.cases):
        baseline = _restrict_to_head_splits(baseline, head_run, find_suite(suite))
    return diff_loaded_results(
        base,
        head,
        baseline,
        head_run,
        options or RunOptions(),
        suite=suite,
        read_options=read_options,
        methods=methods or StatisticalMethods(),
        rerun=rerun,
    )


def _restrict_to_head_splits(baseline: Snapshot, head: Run, suite: Path) -> Snapshot:
    """Restrict `baseline` to the splits that `head` ran, using the split assignments in `suite`."""
    requested_splits, cases = head.header.splits, load_cases(suite)
    inactive_splits = (
        {case.split for case in cases}.difference(requested_splits) if requested_splits else {HOLDOUT}
    )
    active_cases, inactive_cases = (
        [case for case in cases if (case.split in inactive_splits) is is_inactive]
        for is_inactive in (False, True)
    )
    return restrict_to_splits(baseline, requested_splits, active_cases, inactive_cases, suite)


def diff_loaded_results(
    base: ResultsSource,
    head: ResultsSource,
    baseline: Snapshot,
    head_run: Run,
    options: RunOptions,
    *,
    suite: StrPath | None,
    read_options: ReadOptions,
    methods: StatisticalMethods,
    rerun: tuple[ResultsSource, ResultsSource] | None = None,
) -> Report:
    """Compare loaded results, and set `head_run.baseline` to the baseline that was used."""
    notes = []
    if _was_gated_against(head_run, baseline) and (options.override_gate(GateSettings()), methods) == (
        GateSettings(),
        StatisticalMethods(),
    ):
        # Any other test must exclude the gate's retests, and would miss the regressions they detected.
        gate = replace(head_run.header.gate, min_pass_rate=None)
    else:
        if (
            head_run.baseline
            and head_run.rulings
            and build_report(head_run, head_run.header.gate, None, StatisticalMethods()).verdict
            == "regression"
        ):
            notes.append(f"The head's own gate found a regression against {head_run.baseline.title}.")
        head_run.baseline, head_run.rulings = baseline, None
        gate = options.override_gate(_get_comparison_gate(head_run))

    def find_reruns(comparison: Comparison) -> ReplicationStatus:
        if rerun is not None:
            runs = [open_results(side, suite, read_options) for side in (base, *rerun)]
            return summarize_replications(
                [(_compare_supplied_rerun(comparison, head_run, *runs, gate=gate, methods=methods), True)],
                None,
            )
        if not isinstance(base, str | os.PathLike) or not isinstance(head, str | os.PathLike):
            return ReplicationStatus()
        base_reference, head_reference = os.fspath(base), os.fspath(head)
        if not can_be_confirmed(head_run):
            return ReplicationStatus(
                command=shlex.join(
                    ["errorbar", "diff", base_reference, head_reference, "--rerun", "NEW_BASE", "NEW_HEAD"]
                )
            )
        names = (
            _format_pinned_reference(base_reference, baseline.sources[0].run, comparison.base),
            _format_pinned_reference(head_reference, head_run.header.id, comparison.head),
        )
        command = shlex.join(
            ["errorbar", "confirm", *names, *(["--suite", os.fspath(suite)] if suite else [])]
        )
        return summarize_replications(
            list(_iter_confirmations(comparison, baseline, head_run, gate, methods)), command
        )

    report = build_report(head_run, gate, options.target_delta, methods, find_reruns)
    return replace(report, notes=[*notes, *report.notes])


def _was_gated_against(head: Run, base: Snapshot) -> bool:
    """Return whether the adaptive gate has already compared `head` with `base`."""

    def get_snapshot_key(snapshot: Snapshot) -> object:
        return [source.run for source in snapshot.sources], [variant.name for variant in snapshot.variants]

    return bool(head.rulings and head.baseline and get_snapshot_key(head.baseline) == get_snapshot_key(base))


def can_be_confirmed(run: Run) -> bool:
    """Return whether errorbar itself called the system for `run`, and so can call it again."""
    return run.path is not None and not run.header.imported and not run.header.options.outputs


def get_confirmation_key(comparison: Comparison, base: Snapshot, head: Run) -> tuple[str, str]:
    """Return the `RUN#VARIANT` pair by which a confirmation run identifies `comparison`."""
    return f"{base.sources[0].run}#{comparison.base}", f"{head.header.id}#{comparison.head}"


def get_suite_directory(run: Run) -> Path:
    """Return the directory of the suite whose state directory contains `run`."""
    return Path(run.path or "").absolute().parent.parent.parent


def _get_comparison_gate(head: Run) -> GateSettings:
    """Return the gate settings of `head`'s suite, without the overrides from its command-line flags."""
    flags = head.header.options
    suite_settings = {
        name: value for name, value in asdict(head.header.gate).items() if getattr(flags, name, None) is None
    }
    return replace(GateSettings(**suite_settings), min_pass_rate=None)


def _format_pinned_reference(reference: str, run_id: str, variant: str) -> str:
    source, _ = split_reference(reference)
    return f"{run_id if source == LATEST else source}#{variant}"


def _compare_supplied_rerun(
    comparison: Comparison,
    head: Run,
    base: Run,
    new_base: Run,
    new_head: Run,
    *,
    gate: GateSettings,
    methods: StatisticalMethods,
) -> Comparison:
    for original, name, rerun in ((base, comparison.base, new_base), (head, comparison.head, new_head)):
        if len(rerun.trials) > 1 and name not in rerun.trials:
            raise InputError(f"--rerun: {rerun.path} has no system {name!r}. Pick one with FILE#NAME.")
        rerun.select_variant(name if name in rerun.trials else next(iter(rerun.trials)))
        if cause := find_rerun_dependence(original, name, rerun, next(iter(rerun.trials))):
            raise InputError(
                f"--rerun: {rerun.path} is not an independent rerun of {original.path}: {cause}."
            )
    return _compare_runs(build_snapshot(new_base), new_head, gate, methods)


def _iter_confirmations(
    comparison: Comparison, base: Snapshot, head: Run, gate: GateSettings, methods: StatisticalMethods
) -> Iterator[tuple[Comparison, bool]]:
    """Yield each stored replication of `comparison`, and whether it also reran the base."""
    confirmation_key = get_confirmation_key(comparison, base, head)
    old_base = replace(base, variants=tuple(side for side in base.variants if side.name == comparison.base))
    for path, header, _ in StateDirectory(get_suite_directory(head)).iter_runs(head.header.suite):
        if header.options.confirms == confirmation_key:
            rerun = read_concluded_run(path)
            # A confirmation run lists the head last, after the base if the base was rerun.
            *new_base, new_head = build_snapshot(rerun).variants
            base_snapshot = replace(build_snapshot(rerun), variants=tuple(new_base))
            rerun.select_variant(new_head.name)
            yield _compare_runs(base_snapshot if new_base else old_base, rerun, gate, methods), bool(new_base)


def _compare_runs(base: Snapshot, head: Run, gate: GateSettings, methods: StatisticalMethods) -> Comparison:
    head.baseline, head.rulings = base, None
    return build_report(head, gate, None, methods).comparisons[0]


def confirm_comparison(
    base: StrPath,
    head: StrPath,
    *,
    suite: StrPath | None = None,
    methods: StatisticalMethods | None = None,
    concurrency: int | None = None,
    accept_spent_holdout: bool = False,
    monitor: RunMonitor | None = None,
) -> Report:
    """Rerun a comparison and report whether it replicates. The verdict is `pass` only if it does.

    The base is also rerun if the suite still has a variant with the base's configuration.
    """
    base, head = (pin_reference(side, suite) for side in (base, head))
    comparisons = diff_results(base, head, suite=suite, methods=methods).comparisons
    if len(comparisons) > 1:
        raise InputError("there are several comparisons. Pick one with RUN#NAME on each side.")
    baseline, head_run = open_snapshot(base, suite), open_results(head, suite)
    comparison, header = comparisons[0], head_run.header
    if not can_be_confirmed(head_run):
        raise InputError(
            "errorbar did not call this system. Run both sides again, and give them to 'diff --rerun'."
        )
    if comparison.receipt and comparison.receipt.supports not in ("rerun", "ship"):
        raise InputError(f"there is no improvement to confirm. {comparison.receipt.next_step}")

    stored_options = header.options
    options = RunOptions(
        repeat=header.repeat,
        seed=None if header.seed is None else secrets.randbits(31),
        concurrency=concurrency or stored_options.concurrency,
        splits=stored_options.splits,
        accept_spent_holdout=accept_spent_holdout,
        use=stored_options.use,
        grader=stored_options.grader,
        embedder=stored_options.embedder,
        metrics=stored_options.metrics,
        cache="off",
        confirms=get_confirmation_key(comparison, baseline, head_run),
    )
    run_context = prepare_run(get_suite_directory(head_run) / header.file, options)
    shared_config = run_context.suite.shared_config
    head_config = (
        next(info.config for info in header.variants if info.name == comparison.head) | header.shared_config
    )
    base_config = next(side.config for side in baseline.variants if side.name == comparison.base)
    new_head, new_base = (
        [variant for variant in run_context.suite.variants if variant.info.config | shared_config == config][
            :1
        ]
        for config in (head_config, base_config)
    )
    if not new_head:
        raise InputError(f"the suite has no variant that is configured as {comparison.head} was in that run.")
    if has_code_changed(replace(run_context.suite, variants=tuple(new_head)), header.origin):
        raise InputError(
            f"the code has changed since that run. Check out {header.origin.version}, and confirm there."
        )
    if head_config == base_config or has_code_changed(
        replace(run_context.suite, variants=tuple(new_base)), baseline.sources[0].origin
    ):
        new_base = []
    variants = tuple(new_base + new_head)
    rerun_suite = replace(
        run_context.suite,
        variants=variants,
        filtered=len(variants) < len(run_context.suite.variants),
        gate=GateSettings(error_budget=run_context.suite.gate.error_budget),
    )
    execute_run(replace(run_context, suite=rerun_suite), monitor or RunMonitor())

    report = diff_results(base, head, suite=suite, methods=methods)
    provenance = report.comparisons[0].receipt
    assert provenance is not None
    if provenance.reproduced:
        return replace(report, verdict="pass", summary=provenance.next_step)
    suite_flag = ["--suite", os.fspath(suite)] if suite else []
    command = shlex.join(["errorbar", "confirm", *map(os.fspath, (base, head)), *suite_flag])
    if provenance.reproduced is None:
        summary = "The rerun did not finish, or some trials were not graded."
        return replace(report, verdict="error", summary=summary, advice=f"Fix the cause, then: {command}")
    advice = "Add cases, run both sides again, and compare the new runs: errorbar diff NEW_BASE NEW_HEAD"
    return replace(report, verdict="inconclusive", summary=provenance.next_step, advice=advice)
