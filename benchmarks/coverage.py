"""Measure the coverage of each 95% interval: python benchmarks/coverage.py [--replicates N] [--only WORD]

Prints a Markdown table. In each family of scenarios, the first method is errorbar's default.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from itertools import product
from math import comb

import numpy as np
from scipy.special import expit, logit

from errorbar import stats

TARGET = 0.93
Z = 1.959963984540054
CASES = (10, 30, 100)
RATES = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)
# A scenario is a label, the truth, and pairs of (data, weight): simulated, or every outcome with its chance.
Scenario = tuple[str, float, list[tuple[tuple, float]]]


class CoverageSimulation:
    def __init__(self, replicates: int) -> None:
        self.replicates = replicates
        self.rng = np.random.default_rng(0)

    def draw_rates(self, mean, concentration, size):
        """Draw per-case rates around `mean`. A low `concentration` moves them toward 0 and 1."""
        return self.rng.beta(mean * concentration, (1 - mean) * concentration, size)

    def draw_replicates(self, draw: Callable[..., tuple], *settings) -> list[tuple[tuple, float]]:
        return [(draw(*settings), 1 / self.replicates) for _ in range(self.replicates)]

    def generate_single_trial_scenarios(self) -> Iterator[Scenario]:
        for n, percent in product(CASES, range(1, 100)):
            rate = percent / 100
            yield f"{n} cases at {rate}", rate, [((x, n), w) for x, w in enumerate_binomial(n, rate)]

    def generate_repeat_scenarios(self) -> Iterator[Scenario]:
        def draw(n, rate, concentration, k):
            return self.rng.binomial(k, self.draw_rates(rate, concentration, n)), k

        for setting in product(CASES, RATES, (0.2, 2, 200), (3, 10)):
            yield (
                "{} cases at {}, concentration {}, {} trials".format(*setting),
                setting[1],
                self.draw_replicates(draw, *setting),
            )

    def generate_score_scenarios(self) -> Iterator[Scenario]:
        for setting in product(RATES, (0.2, 2, 20), CASES):
            samples = self.draw_replicates(lambda *args: (self.draw_rates(*args),), *setting)
            yield "mean {}, concentration {}, {} cases".format(*setting), setting[0], samples

    def draw_changed_rates(self, n, rate, change):
        """Draw fixed per-case rates for the base and the head."""
        base = self.draw_rates(rate, 5, n).clip(1e-4, 1 - 1e-4)
        head = expit(logit(base) + {"drift": -1, "both ways": self.rng.normal(0, 2, n)}.get(change, 0))
        if change == "one broken":
            head[base.argmax()] = 0
        return base, head

    def generate_fixed_case_scenarios(self) -> Iterator[Scenario]:
        def draw(base, head, base_trials, head_trials):
            passes = self.rng.binomial(base_trials, base), self.rng.binomial(head_trials, head)
            return passes[0], base_trials, passes[1], head_trials

        changes, designs = (
            ("none", "drift", "one broken", "both ways"),
            ((1, 1), (5, 5), (10, 1), (10, 2), "2 to 5"),
        )
        for n, rate, change, design in product((10, 50), (0.02, 0.5, 0.9, 0.98), changes, designs):
            base, head = self.draw_changed_rates(n, rate, change)
            trials = self.rng.integers(2, 6, (2, n)) if design == "2 to 5" else design
            label = f"{n} cases at {rate}, change: {change}, trials {design}"
            yield label, (head - base).mean(), self.draw_replicates(draw, base, head, *trials)

    def generate_canceling_scenarios(self) -> Iterator[Scenario]:
        """Yield the exact test's worst known scenario: every case's rate changes, with a mean change of 0."""

        def draw(base, base_trials, head_trials):
            head = self.rng.binomial(head_trials, 0.5, len(base))
            return self.rng.binomial(base_trials, base), base_trials, head, head_trials

        for n, trials in product((10, 50), ((1, 1), (5, 5), (10, 5), (10, 2), (10, 1))):
            base = np.resize([0.02, 0.98], n)
            yield (
                f"{n} steady cases turn into coin flips, trials {trials}",
                0,
                self.draw_replicates(draw, base, *trials),
            )

    def generate_fixed_score_scenarios(self) -> Iterator[Scenario]:
        def draw(means, concentration, trials):
            return tuple(
                self.draw_rates(m[:, None], concentration, (10, k)).tolist()
                for m, k in zip(means, trials, strict=True)
            )

        for rate, change, concentration, trials in product(
            (0.5, 0.95), ("none", "drift"), (1, 20), ((1, 1), (3, 3), (5, 2))
        ):
            base, head = self.draw_changed_rates(10, rate, change)
            label = f"10 cases at {rate}, change: {change}, concentration {concentration}, trials {trials}"
            yield label, (head - base).mean(), self.draw_replicates(draw, (base, head), concentration, trials)

    def generate_new_case_scenarios(self) -> Iterator[Scenario]:
        def draw(n, rate, lost, k):
            base = self.draw_rates(rate, 1, n)
            head = base * (self.rng.random(n) >= lost)
            return ((self.rng.binomial(k, head) - self.rng.binomial(k, base)) / k,)

        for n, rate, lost, k in product(CASES, (0.02, 0.5, 0.9, 0.98), (0, 0.03, 0.1, 0.3, 0.9), (1, 5)):
            label = f"{n} cases at {rate}, {lost:.0%} of them break, {k} trials"
            yield label, -rate * lost, self.draw_replicates(draw, n, rate, lost, k)

    def generate_unpaired_rate_scenarios(self) -> Iterator[Scenario]:
        for (n, m), base, head in product(((10, 10), (10, 50), (50, 50)), RATES, RATES):
            outcomes = [
                ((np.arange(n) < x, np.arange(m) < y), v * w)
                for (x, v), (y, w) in product(enumerate_binomial(n, base), enumerate_binomial(m, head))
            ]
            yield f"{n} cases at {base}, {m} at {head}", head - base, outcomes

    def generate_unpaired_score_scenarios(self) -> Iterator[Scenario]:
        def draw(n, m, base, head, concentration):
            return self.draw_rates(base, concentration, n), self.draw_rates(head, concentration, m)

        pairs = ((0.02, 0.02), (0.02, 0.98), (0.5, 0.5), (0.5, 0.9), (0.9, 0.98), (0.98, 0.9))
        for (n, m), (base, head), concentration in product(((10, 10), (10, 50), (50, 50)), pairs, (0.2, 5)):
            label = f"{n} cases at {base}, {m} at {head}, concentration {concentration}"
            yield label, head - base, self.draw_replicates(draw, n, m, base, head, concentration)

    def generate_cluster_scenarios(self) -> Iterator[Scenario]:
        def draw(labels, rate, concentration):
            return self.rng.random(len(labels)) < self.draw_rates(rate, concentration, labels[-1] + 1)[
                labels
            ], labels

        for (name, labels), rate, concentration in product(
            generate_cluster_layouts(), (0.02, 0.2, 0.5, 0.9, 0.98), (1, 10)
        ):
            yield (
                f"{name} at {rate}, concentration {concentration}",
                rate,
                self.draw_replicates(draw, labels, rate, concentration),
            )

    def generate_cluster_difference_scenarios(self) -> Iterator[Scenario]:
        def draw(labels, rate, lost):
            base = self.draw_rates(rate, 2, labels[-1] + 1)
            head = base * (1 - self.draw_rates(lost, 1, len(base)))
            passed = self.rng.random((2, len(labels))) < np.stack([base, head])[:, labels]
            return passed[1] * 1.0 - passed[0], labels

        for (name, labels), rate, lost in product(generate_cluster_layouts(), (0.05, 0.5, 0.98), (0.02, 0.3)):
            yield (
                f"{name} at {rate}, {lost:.0%} of passes lost",
                -rate * lost,
                self.draw_replicates(draw, labels, rate, lost),
            )

    def generate_macro_f1_scenarios(self) -> Iterator[Scenario]:
        def draw(n, cells):
            return (self.rng.multinomial(n, cells.ravel()).reshape(cells.shape),)

        mixes = ((0.5, 0.5), (0.9, 0.1), (0.6, 0.3, 0.1), (0.2,) * 5)
        for n, mix, accuracy in product(CASES, mixes, (0.05, 0.5, 0.8, 0.98)):
            cells = np.array(mix)[:, None] * np.where(
                np.eye(len(mix)), accuracy, (1 - accuracy) / (len(mix) - 1)
            )
            truth = (2 * cells.diagonal() / (cells.sum(axis=0) + cells.sum(axis=1))).mean()
            yield f"{n} cases, labels {mix}, accuracy {accuracy}", truth, self.draw_replicates(draw, n, cells)

    def generate_judge_scenarios(self) -> Iterator[Scenario]:
        def draw(labels, cells):
            sample = self.rng.multinomial(labels, cells)
            return sample[:2].sum() + self.rng.binomial(1000 - labels, sum(cells[:2])), sample

        for labels, rate, (finds, rejects) in product(CASES, RATES, ((0.7, 0.7), (0.95, 0.6), (0.95, 0.95))):
            cells = (rate * finds, (1 - rate) * (1 - rejects), (1 - rate) * rejects, rate * (1 - finds))
            label = f"{labels} labels at {rate}, sensitivity {finds}, specificity {rejects}"
            yield label, rate, self.draw_replicates(draw, labels, cells)


def enumerate_binomial(n, rate):
    probabilities = ((x, comb(n, x) * rate**x * (1 - rate) ** (n - x)) for x in range(n + 1))
    return [(x, probability) for x, probability in probabilities if probability > 1e-7]


def generate_cluster_layouts():
    uneven = (100, 30, 20, 15, 10, 10, 5, 4, 3, 1, 1, 1)
    for name, sizes in {
        "5 clusters of 2": [2] * 5,
        "30 clusters of 5": [5] * 30,
        "12 uneven clusters": uneven,
    }.items():
        yield name, np.repeat(np.arange(len(sizes)), sizes).tolist()


def build_wald_interval(estimate, variance):
    return stats.Interval(estimate, estimate - Z * variance**0.5, estimate + Z * variance**0.5, "")


def compute_normal_interval(values):
    return build_wald_interval(values.mean(), values.var(ddof=1) / len(values))


def compute_percentile_bootstrap(values):
    # Not stats.bootstrap_interval, which falls back on the Beta interval when all values are equal.
    means = np.sort(np.random.default_rng(0).choice(values, (399, len(values))).mean(axis=1))
    return stats.Interval(values.mean(), means[9], means[-10], "")


def compute_normal_paired_interval(base_passes, base_trials, head_passes, head_trials):
    base, head = base_passes / base_trials, head_passes / head_trials
    variances = base * (1 - base) / np.maximum(base_trials - 1, 1) + head * (1 - head) / np.maximum(
        head_trials - 1, 1
    )
    single = np.minimum(base_trials, head_trials) == 1
    return build_wald_interval(
        (head - base).mean(), np.where(single, (head - base) ** 2, variances).sum() / len(base) ** 2
    )


def compute_normal_unpaired_interval(base, head):
    return build_wald_interval(
        head.mean() - base.mean(), base.var(ddof=1) / len(base) + head.var(ddof=1) / len(head)
    )


def compute_cluster_robust_interval(values, labels):
    totals = np.bincount(labels, values - values.mean())
    return build_wald_interval(
        values.mean(), totals @ totals * len(totals) / (len(totals) - 1) / len(values) ** 2
    )


def compute_corrected_interval(judge_passes, sample):
    names = ("true_passes", "false_passes", "true_fails", "false_fails")
    return stats.judge_corrected_rate(judge_passes, 1000, **dict(zip(names, sample, strict=True)))


FAMILIES = {
    "Rate, one trial a case": (
        CoverageSimulation.generate_single_trial_scenarios,
        {
            "Wilson": stats.wilson,
            "Clopper-Pearson": stats.clopper_pearson,
            "normal": lambda x, n: build_wald_interval(x / n, x * (n - x) / n**3),
        },
    ),
    "Rate, with repeats": (
        CoverageSimulation.generate_repeat_scenarios,
        {
            "Beta": stats.pass_rate,
            "normal": lambda passes, k: compute_normal_interval(passes / k),
            "percentile bootstrap": lambda passes, k: compute_percentile_bootstrap(passes / k),
            "Wilson on pooled trials": lambda passes, k: stats.wilson(passes.sum(), k * len(passes)),
        },
    ),
    "Mean score": (
        CoverageSimulation.generate_score_scenarios,
        {"Beta": stats.beta_interval, "normal": compute_normal_interval},
    ),
    "Rate difference, these cases": (
        CoverageSimulation.generate_fixed_case_scenarios,
        {
            "Beta with the exact test": stats.difference_on_these_cases,
            "normal": compute_normal_paired_interval,
        },
    ),
    "Rate difference, changes cancel": (
        CoverageSimulation.generate_canceling_scenarios,
        {"Beta with the exact test": stats.difference_on_these_cases},
    ),
    "Score difference, these cases": (
        CoverageSimulation.generate_fixed_score_scenarios,
        {
            "Beta with the permutation test": lambda *sides: stats.score_difference_on_these_cases(
                *sides, resamples=999
            ),
        },
    ),
    "Difference, new cases": (
        CoverageSimulation.generate_new_case_scenarios,
        {
            "paired Beta": stats.difference_on_new_cases,
            "normal": compute_normal_interval,
            "percentile bootstrap": compute_percentile_bootstrap,
        },
    ),
    "Unpaired rates": (
        CoverageSimulation.generate_unpaired_rate_scenarios,
        {
            "Newcombe, or Beta at the edges": stats.unpaired_difference,
            "normal": compute_normal_unpaired_interval,
        },
    ),
    "Unpaired scores": (
        CoverageSimulation.generate_unpaired_score_scenarios,
        {"unpaired Beta": stats.unpaired_difference, "Welch": stats.welch},
    ),
    "Rate, new clusters": (
        CoverageSimulation.generate_cluster_scenarios,
        {
            "clustered Beta": stats.clustered_interval,
            "usual clustered errors": compute_cluster_robust_interval,
        },
    ),
    "Difference, new clusters": (
        CoverageSimulation.generate_cluster_difference_scenarios,
        {
            "clustered Beta": stats.clustered_difference,
            "usual clustered errors": compute_cluster_robust_interval,
        },
    ),
    "Macro-F1": (CoverageSimulation.generate_macro_f1_scenarios, {"Beta": stats.macro_f1}),
    "Judge-corrected rate": (
        CoverageSimulation.generate_judge_scenarios,
        {
            "Beta": compute_corrected_interval,
            "Wilson on the judge's verdicts": lambda passes, _: stats.wilson(passes, 1000),
        },
    ),
}


def measure_coverage(method, truth, samples):
    """Return the coverage and the mean width of `method`'s intervals."""
    intervals, weights = [method(*data) for data, _ in samples], [weight for _, weight in samples]
    rows = [
        (interval.low - 1e-12 <= truth <= interval.high + 1e-12, interval.high - interval.low)
        for interval in intervals
    ]
    return np.average(rows, axis=0, weights=weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--only", default="", help="run the families whose name holds this")
    options = parser.parse_args()
    print(
        "| quantity | method | worst | mean | scenarios under 93% | mean width |\n|---|---|--:|--:|--:|--:|"
    )
    for family, (scenarios, methods) in FAMILIES.items():
        if options.only.lower() not in family.lower():
            continue
        results = []
        for label, truth, samples in scenarios(CoverageSimulation(options.replicates)):
            results.append([measure_coverage(method, truth, samples) for method in methods.values()])
            if results[-1][0][0] < TARGET:
                print(f"under target: {family}: {label}: {results[-1][0][0]:.1%}", file=sys.stderr)
        for index, name in enumerate(methods):
            coverage, width = np.array(results)[:, index].T
            title = f"| {name}" if index else f"{family} | **{name}**"
            under = f"{(coverage < TARGET).sum()} of {len(coverage)}"
            print(
                f"| {title} | {coverage.min():.1%} | {coverage.mean():.1%} | {under} | {width.mean():.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
