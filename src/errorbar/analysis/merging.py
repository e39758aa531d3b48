"""Merge several runs into one, as repeats of the same systems or as separate variants."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from errorbar.analysis.pairing import diff_settings
from errorbar.errors import InputError
from errorbar.records.run import CaseInfo, ImportMetadata, Run, TrialResult, VariantInfo

_VariantMapping = tuple[Run, VariantInfo, VariantInfo]
"""A run, one of its variants, and the corresponding variant of the merged run."""


def merge_as_repeats(runs: Sequence[Run]) -> Run:
    """Merge `runs` as repeats. Variants are matched by name, unless every run has only one."""
    if len(runs) == 1:
        return runs[0]
    all_single_variant = all(len(run.header.variants) == 1 for run in runs)
    first: dict[str, VariantInfo] = {}
    mappings = []
    for run in runs:
        for variant in run.header.variants:
            first_variant = first.setdefault("" if all_single_variant else variant.name, variant)
            if differing := diff_settings(
                first_variant.config, variant.config, stated_only=bool(run.header.imported)
            ):
                raise InputError(
                    f"{run.path} is not a repeat of {runs[0].path}: its {differing[0].name} differs. "
                    "To compare systems, use 'errorbar diff' or 'errorbar rank'."
                )
            if run is not runs[0] and any(result.is_repeated for result in run.count_results(variant.name)):
                raise InputError(f"{run.path} replayed cached answers, so it is not an independent repeat.")
            mappings.append((run, variant, first_variant))
    return _merge_runs(runs, mappings)


def merge_as_variants(runs: Sequence[Run]) -> Run:
    """Merge `runs` with every variant kept separate. Duplicate names are prefixed with their run."""
    if len(runs) == 1:
        return runs[0]
    names = [variant.name for run in runs for variant in run.header.variants]
    ids = [run.header.id for run in runs]
    mappings = []
    for run in runs:
        source = run.header.id if ids.count(run.header.id) == 1 else run.path
        for variant in run.header.variants:
            name = variant.name if names.count(variant.name) == 1 else f"{source}#{variant.name}"
            mappings.append((run, variant, replace(variant, name=name)))
    if len({system.name for _, _, system in mappings}) < len(mappings):
        counts = Counter(system.name for _, _, system in mappings)
        raise InputError(f"the system {counts.most_common(1)[0][0]!r} is named twice.")
    return _merge_runs(runs, mappings)


def _merge_runs(runs: Sequence[Run], mappings: Sequence[_VariantMapping]) -> Run:
    cases, names = _merge_cases(runs)
    systems = {system.name: system for _, _, system in mappings}
    header = replace(
        runs[0].header,
        id=" + ".join(dict.fromkeys(run.header.id for run in runs)),
        suite=" + ".join(dict.fromkeys(run.header.suite for run in runs)),
        variants=tuple(systems.values()),
        cases=len(cases),
        sampling="fixed",
        git=None,
        base_variants=(),
        filtered=any(run.header.filtered for run in runs),
        holdout_spent=any(run.header.holdout_spent for run in runs),
        imported=_merge_import_metadata(runs, mappings),
    )
    merged = Run(header, cases)
    for run, variant, system in mappings:
        trials = merged.trials[system.name]
        for name, case_trials, planned_count in zip(
            names[id(run)], run.trials[variant.name], run.planned_trials[variant.name], strict=True
        ):
            missing: list[TrialResult | None] = [None] * (planned_count - len(case_trials))
            trials[merged.case_indices[name]] += case_trials[:planned_count] + missing
    merged.planned_trials = {name: tuple(map(len, trials)) for name, trials in merged.trials.items()}
    return merged


def _merge_cases(runs: Sequence[Run]) -> tuple[list[CaseInfo], dict[int, list[str]]]:
    """Return the union of the runs' cases, and each run's case ids in it. An edited case gets a new id."""
    by_content = len({run.header.tool for run in runs}) == 1
    cases: dict[str, CaseInfo] = {}
    names: dict[int, list[str]] = {}
    for run in runs:
        run_case_ids = {case.id for case in run.cases}
        moved = {
            case.fingerprint: case.id
            for case in cases.values()
            if case.fingerprint and case.id not in run_case_ids
        }
        names[id(run)] = []
        for case in run.cases:
            name = (
                case.id if case.id in cases or not by_content else moved.pop(case.fingerprint or "", case.id)
            )
            known_fingerprint = cases[name].fingerprint if name in cases else None
            if (
                by_content
                and known_fingerprint
                and case.fingerprint
                and known_fingerprint != case.fingerprint
            ):
                name = f"{case.id} ({case.fingerprint})"
            cases.setdefault(name, case if name == case.id else replace(case, id=name))
            if case.split and not cases[name].split:
                cases[name] = replace(cases[name], split=case.split)
            names[id(run)].append(name)
    return list(cases.values()), names


def _merge_import_metadata(runs: Sequence[Run], mappings: Sequence[_VariantMapping]) -> ImportMetadata | None:
    sources = [run.header.imported for run in runs if run.header.imported]
    if not sources:
        return None
    if len({source.scale for source in sources}) > 1:
        raise InputError("the files' scores are on different scales. Specify one with --scale.")
    if len(metrics := {source.metric for source in sources if len(source.metrics) > 1}) > 1:
        raise InputError(
            f"the files have different metrics ({', '.join(map(str, metrics))}). Specify one with --metric."
        )
    pooled = len({system.name for _, _, system in mappings}) < len(mappings)
    stated = {
        system.name: run.header.imported.stated[variant.name]
        for run, variant, system in mappings
        if not pooled and run.header.imported and variant.name in run.header.imported.stated
    }
    return replace(
        sources[0],
        files=tuple(file for source in sources for file in source.files),
        scored=any(source.scored for source in sources),
        incomplete=" ".join(source.incomplete for source in sources if source.incomplete) or None,
        unordered=any(source.unordered for source in sources),
        stated=stated,
        notes=tuple(dict.fromkeys(note for source in sources for note in source.notes)),
    )
