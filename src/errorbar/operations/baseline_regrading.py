"""Grade the outputs behind a baseline's trials again, with the current checks and judges."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from errorbar.checks import Judge, Rule
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.preparation import RunContext, load_saved_answers
from errorbar.operations.recording_run import execute_recording, restrict_to_cases
from errorbar.operations.system_fingerprint import (
    compute_settings_digest,
    get_judges,
    has_same_settings,
    replace_judges,
    runs_code,
)
from errorbar.records.digest import encode_canonical_json
from errorbar.records.metrics import CACHE_HIT, COST, LATENCY, TOKENS
from errorbar.records.run import CaseDetail, TrialDetail
from errorbar.records.snapshot import FAILED, PASSED, CaseOutcomes, Snapshot
from errorbar.store import read_details
from errorbar.suite import Case, SavedAnswer, SavedAnswers, Variant, compute_inputs_digest

_USAGE_METRICS = (COST, TOKENS, LATENCY, CACHE_HIT)

type CaseAnswers = dict[str, list[SavedAnswer]]
"""The stored answers to one case, by variant name."""


class _StoredRun(Struct, frozen=True):
    answers: SavedAnswers
    cases: dict[str, CaseDetail]
    ids_by_vars: dict[str, str]
    redacted: set[tuple[str, str]]
    """The variant name and id of each case that has an output from which a secret was removed."""


class ChangedInputsError(Exception):
    """The system would be given other inputs for a case than in its stored trials."""


class StoredOutputs:
    """Finds the answers to the suite's cases in stored runs."""

    def __init__(self, run_context: RunContext, baseline: Snapshot) -> None:
        self._run_context, self._baseline = run_context, baseline
        self._get_run = cache(self._read_run)

    def _read_run(self, run_id: str) -> _StoredRun | None:
        state_directory = self._run_context.state_directory
        try:
            answers, path = load_saved_answers(run_id, state_directory, self._baseline.suite)
        except InputError:  # The run file is missing or corrupt.
            return None
        cases, redacted = {}, set()
        for line in read_details(path):
            if isinstance(line, CaseDetail):
                cases[line.id] = line
            elif isinstance(line, TrialDetail) and line.scrubbed:
                redacted.add((line.variant, line.case))
        ids_by_vars = {compute_inputs_digest(case.vars): case.id for case in cases.values()}
        return _StoredRun(answers, cases, ids_by_vars, redacted)

    def find_answers(
        self, case: Case, bases: Mapping[str, CaseOutcomes], run_id: str | None = None
    ) -> CaseAnswers | None:
        """Return the answers behind `bases`, the baseline's outcomes of `case`, or `None` if any is gone.

        With `run_id`, return that run's answers instead. Raise `ChangedInputsError` if they do not apply.
        """
        answers: CaseAnswers = defaultdict(list)
        for variant in self._run_context.suite.variants:
            base = bases[variant.name]
            sources = zip(self._baseline.sources, base.trial_counts_by_run, strict=False)
            counts = {run_id: None} if run_id else {source.run: count for source, count in sources if count}
            for source_id, count in counts.items():
                run = self._get_run(source_id)
                found = run and self._find_run_answers(run, variant, case, base)
                if not found or count not in (None, len(found)):
                    if base.inputs_digest not in (None, case.inputs_digest):
                        raise ChangedInputsError
                    return None
                answers[variant.name] += found
        return answers

    def _find_run_answers(
        self, run: _StoredRun, variant: Variant, case: Case, base: CaseOutcomes
    ) -> Sequence[SavedAnswer] | None:
        variables = self._run_context.suite.secrets.redact_data(case.vars)
        stored = run.cases.get(base.id)
        if stored is None or stored.vars != variables:
            # The baseline may have followed a rename since the run.
            stored = run.cases.get(run.ids_by_vars.get(compute_inputs_digest(variables), base.id))
        if stored is None or (variant.name, stored.id) in run.redacted:
            return None
        answers = run.answers.get(variant.name, {}).get(stored.id)
        if not answers:
            return None
        changed_vars = {
            name for name in stored.vars | variables if stored.vars.get(name) != variables.get(name)
        }
        if not changed_vars and base.inputs_digest == case.inputs_digest:
            return answers
        is_conversation = bool(case.turns or case.tool_results) or any(
            answer.turns or any(message.tool_calls for message in answer.messages or ()) for answer in answers
        )
        if is_conversation and base.inputs_digest is None and not changed_vars:
            return None  # Only the digest can show that the turns and tool results are unchanged.
        if is_conversation or (
            changed_vars and _may_receive_vars(variant, case, base, answers[0], changed_vars)
        ):
            raise ChangedInputsError
        return answers


def _may_receive_vars(
    variant: Variant, case: Case, base: CaseOutcomes, answer: SavedAnswer, names: Collection[str]
) -> bool:
    """Return whether the system may receive any var in `names`, as opposed to only the checks."""
    if variant.build_request(case, 0, None).messages != answer.messages:
        return True
    config = variant.info.config
    settings = encode_canonical_json(
        {key: value for key, value in config.items() if key != "prompt"}
    ).decode()
    if any(re.search(rf"\{{[{{%].*\b{re.escape(name)}\b", settings) for name in names):
        return True
    return runs_code(config) and (base.read_vars is None or not set(names).isdisjoint(base.read_vars))


def grade_answers(
    run_context: RunContext, answers: Mapping[str, CaseAnswers], monitor: RunMonitor
) -> Snapshot:
    """Grade `answers`, which are by case id, in a run that calls no system under test."""
    run_context = restrict_to_cases(run_context, answers)
    suite = run_context.suite
    variants = tuple(
        replace(
            variant, source={case_id: by_variant[variant.name] for case_id, by_variant in answers.items()}
        )
        for variant in suite.variants
    )
    cases = tuple(replace(case, must_pass=None) for case in suite.cases)
    suite = replace(suite, variants=variants, cases=cases, repeat=1)
    options = replace(run_context.options, scheduler=None)
    return execute_recording(replace(run_context, suite=suite, options=options), monitor)[0]


def apply_grades(
    baseline: Snapshot,
    regraded: Snapshot,
    bases: Mapping[str, Mapping[str, CaseOutcomes]],
    cases: Sequence[Case],
) -> Snapshot:
    """Return `baseline` with the outcomes of `regraded`. `bases` has the old ones, by case id and variant."""
    reads_no_vars = {
        case.id
        for case in cases
        if all(isinstance(assertion.check, Rule | Judge) for assertion in case.all_assertions)
    }
    new_variants, variants = {variant.name: variant for variant in regraded.variants}, []
    for variant in baseline.variants:
        new_cases = new_variants[variant.name].cases if variant.name in new_variants else ()
        replacements = {
            (base := bases[case.id][variant.name]).id: _merge_grades(base, case, case.id in reads_no_vars)
            for case in new_cases
        }
        variants.append(
            replace(variant, cases=tuple(replacements.get(case.id, case) for case in variant.cases))
        )
    return adopt_judges(replace(baseline, variants=tuple(variants)), regraded)


def _merge_grades(base: CaseOutcomes, regraded: CaseOutcomes, reads_no_vars: bool) -> CaseOutcomes:
    """Return the new grades with what `base` recorded about the system."""
    usage = {key: column for key, column in (base.metrics or {}).items() if key in _USAGE_METRICS}
    anchor = base.anchor
    # Under stricter checks, the anchor's passes would overstate the old system.
    if (PASSED, FAILED) in zip(base.marks, regraded.marks, strict=True):
        anchor = None
    elif anchor and base.scores != regraded.scores:
        anchor = None if regraded.scores else replace(anchor, scores=None)
    return replace(
        regraded,
        runs=base.runs,
        recovered=base.recovered,
        read_vars=base.read_vars if reads_no_vars else None,
        metrics=(regraded.metrics or {}) | usage or None,
        anchor=anchor,
    )


def adopt_judges(baseline: Snapshot, current: Snapshot) -> Snapshot:
    """Return `baseline` with the judges of `current` in its settings."""
    judges = get_judges(current)
    digest = compute_settings_digest(baseline, judges)
    return replace(
        baseline,
        sources=tuple(
            replace(source, system=digest) if has_same_settings(source, baseline, current) else source
            for source in baseline.sources
        ),
        variants=tuple(
            replace(side, config=replace_judges(side.config, judges)) for side in baseline.variants
        ),
    )
