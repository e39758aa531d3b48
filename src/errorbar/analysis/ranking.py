"""Rank a run's variants, with the range of ranks that the significant differences allow."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from errorbar import stats
from errorbar.analysis.estimates import (
    estimate_paired_difference,
    estimate_unpaired_difference,
    reduce_cases,
    to_estimate,
)
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.estimates import Estimate
from errorbar.records.gate_decision import ErrorTreatment, Measure
from errorbar.records.report import RankedPair, RankedSystem, Ranking, TagRanking, VariantReport
from errorbar.records.run import Run
from errorbar.records.settings import StatisticalMethods
from errorbar.stats.validation import Floats

MAX_RANKED_SYSTEMS = 300
_MAX_TAG_TESTS = 20_000


class _CaseValueMatrix:
    """Each system's value on each case of a run, with NaN for a missing value."""

    def __init__(self, run: Run, methods: StatisticalMethods) -> None:
        measure: Measure = "score" if run.header.scored else "pass rate"
        self._method = methods.method
        self._values: dict[tuple[str, ErrorTreatment], Floats] = {}
        self._errored = set()
        for side in build_snapshot(run).variants:
            case_indices = [run.case_indices[case.id] for case in side.cases]
            treatments: list[ErrorTreatment] = ["left out"]
            if any(case.ungraded for case in side.cases):
                self._errored.add(side.name)
                treatments += ["as passes", "as failures"]
            for error_treatment in treatments:
                row = self._values[side.name, error_treatment] = np.full(len(run.cases), np.nan)
                row[case_indices] = reduce_cases(side.cases, measure, methods.reducer, error_treatment)

    def get_row(self, name: str, error_treatment: ErrorTreatment = "left out") -> Floats:
        return self._values[name, error_treatment if name in self._errored else "left out"]

    def compute_means(self, names: Sequence[str], case_indices: Sequence[int] | slice) -> dict[str, float]:
        """Return each system's mean on `case_indices`, highest first. Omit systems with no value."""
        rows = {name: self.get_row(name)[case_indices] for name in names}
        system_means = {name: float(np.nanmean(row)) for name, row in rows.items() if not np.isnan(row).all()}
        return dict(sorted(system_means.items(), key=lambda item: -item[1]))

    def compare_systems(
        self, first: str, second: str, case_indices: Sequence[int] | slice
    ) -> tuple[stats.Difference, float, int]:
        """Return `first` minus `second`, its p-value under worst-case errors, and the shared case count."""
        difference, shared = self._estimate_difference(
            self.get_row(first)[case_indices], self.get_row(second)[case_indices]
        )
        p_value = difference.p_value
        if self._errored & {first, second}:
            pessimistic_treatments: tuple[ErrorTreatment, ErrorTreatment] = ("as failures", "as passes")
            upper, lower = pessimistic_treatments if difference.estimate > 0 else pessimistic_treatments[::-1]
            worst_case, _ = self._estimate_difference(
                self.get_row(first, upper)[case_indices], self.get_row(second, lower)[case_indices]
            )
            p_value = (
                max(p_value, worst_case.p_value) if worst_case.estimate * difference.estimate > 0 else 1.0
            )
        return difference, p_value, shared

    def _estimate_difference(self, first: Floats, second: Floats) -> tuple[stats.Difference, int]:
        shared_mask = ~np.isnan(first + second)
        if shared_mask.any():
            return estimate_paired_difference(second[shared_mask], first[shared_mask], self._method), int(
                shared_mask.sum()
            )
        return estimate_unpaired_difference(
            second[~np.isnan(second)], first[~np.isnan(first)], self._method
        ), 0


def build_ranking(
    run: Run, variants: Mapping[str, VariantReport], methods: StatisticalMethods, alpha: float
) -> Ranking | None:
    """Rank `variants`. Return `None` if fewer than two are graded, or they exceed `MAX_RANKED_SYSTEMS`."""
    if not 1 < len(variants) <= MAX_RANKED_SYSTEMS:
        return None
    table, all_cases = _CaseValueMatrix(run, methods), slice(None)
    means = table.compute_means(list(variants), all_cases)
    if len(means) < 2:
        return None
    differences = {names: table.compare_systems(*names, all_cases) for names in combinations(means, 2)}
    # The mean difference from the other systems. Its order equals that of the means if all share their cases.
    mean_differences = dict.fromkeys(means, 0.0)
    for (first, second), (difference, _, _) in differences.items():
        mean_differences[first] += difference.estimate / len(means)
        mean_differences[second] -= difference.estimate / len(means)
    means = {
        name: round(mean_differences[name], 9)
        for name in sorted(means, key=lambda name: -round(mean_differences[name], 9))
    }
    differences = {
        names: differences.get(names) or table.compare_systems(*names, all_cases)
        for names in combinations(means, 2)
    }
    corrected = stats.holm([p_value for _, p_value, _ in differences.values()]).tolist()
    pairs = [
        RankedPair(
            first=first,
            second=second,
            design="paired" if shared else "unpaired",
            cases=shared,
            delta=to_estimate(difference),
            p_value=p_value,
            p_holm=p_holm,
            significant=p_holm <= alpha,
        )
        for ((first, second), (difference, p_value, shared)), p_holm in zip(
            differences.items(), corrected, strict=True
        )
    ]
    # On their shared cases, two systems can be in the reverse order.
    significant_wins = {
        (pair.first, pair.second) if (pair.delta.estimate or 0) > 0 else (pair.second, pair.first)
        for pair in pairs
        if pair.significant
    }
    worse_systems = _find_worse_on_new_clusters(run, table, list(means), len(pairs), alpha)
    return Ranking(
        design=" and ".join(sorted({pair.design for pair in pairs})),
        method=" and ".join(sorted({pair.delta.method for pair in pairs})) + ", Holm-corrected",
        reducer=str(methods.reducer),
        alpha=alpha,
        systems=[
            _build_system_rank(variants[name], means, significant_wins, table, methods, worse_systems)
            for name in means
        ],
        pairs=pairs,
        by_tag=_rank_by_tag(run, table, list(means), alpha),
    )


def _build_system_rank(
    variant: VariantReport,
    means: Mapping[str, float],
    significant_wins: set[tuple[str, str]],
    table: _CaseValueMatrix,
    methods: StatisticalMethods,
    worse_on_new_clusters: set[str] | None,
) -> RankedSystem:
    name, row = variant.name, table.get_row(variant.name)
    quality: Estimate = variant.pass_rate
    if methods.reducer.k > 1:
        quality = to_estimate(stats.beta_interval(row[~np.isnan(row)]))
    clustered = variant.on_new_clusters
    best = 1 + sum((other, name) in significant_wins for other in means)
    worst = len(means) - sum((name, other) in significant_wins for other in means)
    return RankedSystem(
        name=name,
        rank=min(max(1 + sum(mean > means[name] for mean in means.values()), best), worst),
        best_rank=best,
        worst_rank=worst,
        tied_with_best=(next(iter(means)), name) not in significant_wins,
        tied_on_new_clusters=None if worse_on_new_clusters is None else name not in worse_on_new_clusters,
        quality=quality,
        on_new_clusters=clustered.rate if clustered and methods.reducer.k == 1 else None,
        cases=variant.cases,
        errored=variant.errored + variant.missing,
        cost_usd_per_trial=variant.cost_usd_per_trial,
        tokens_per_trial=variant.tokens_per_trial,
        median_latency_ms=variant.latency.median_ms if variant.latency else None,
    )


def _find_worse_on_new_clusters(
    run: Run, table: _CaseValueMatrix, names: list[str], pair_count: int, alpha: float
) -> set[str] | None:
    """Return the systems that are significantly worse than the best in a clustered test.

    The level is corrected for `pair_count` pairs. Return `None` if the run has no clusters.
    """
    if all(case.cluster is None for case in run.cases):
        return None
    worse_systems = set()
    for name in names[1:]:
        differences = table.get_row(names[0], "as failures") - table.get_row(name, "as passes")
        shared = np.flatnonzero(~np.isnan(differences))
        clusters = [run.cases[index].cluster_key for index in shared]
        if (
            clusters
            and stats.clustered_difference(differences[shared], clusters, 1 - alpha / pair_count).low > 0
        ):
            worse_systems.add(name)
    return worse_systems


def _rank_by_tag(run: Run, table: _CaseValueMatrix, names: list[str], alpha: float) -> dict[str, TagRanking]:
    indices_by_tag: dict[str, list[int]] = {}
    for case_index, case in enumerate(run.cases):
        for tag in case.tags:
            indices_by_tag.setdefault(tag, []).append(case_index)
    if len(indices_by_tag) * len(names) > _MAX_TAG_TESTS:
        return {}
    means = {
        tag: system_means
        for tag in sorted(indices_by_tag)
        if (system_means := table.compute_means(names, indices_by_tag[tag]))
    }
    differences = {
        (tag, other): table.compare_systems(best, other, indices_by_tag[tag])
        for tag, (best, *rest) in means.items()
        for other in rest
    }
    # The best system was selected from the data, so the correction covers every pair, tested or not.
    untested = sum(len(system_means) * (len(system_means) - 1) // 2 for system_means in means.values()) - len(
        differences
    )
    corrected = stats.holm([p_value for _, p_value, _ in differences.values()] + [1.0] * untested)
    significant = {
        key
        for (key, (difference, _, _)), p_holm in zip(differences.items(), corrected, strict=False)
        if p_holm <= alpha and difference.estimate > 0
    }
    return {
        tag: TagRanking(
            cases=len(indices_by_tag[tag]),
            quality=system_means,
            below_best=[name for name in system_means if (tag, name) in significant],
        )
        for tag, system_means in means.items()
    }
