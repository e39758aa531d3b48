"""Measures the adaptive gate on simulated outcomes, and prints Markdown tables.

Exits 1 if a metric misses its target by more than its sampling error.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from . import limits, metric_targets, paired_targets, targets
from .result_tables import BenchmarkReport

SECTIONS = {
    "design": targets.measure_design_profiles,
    "held-out": targets.measure_held_out_profiles,
    "hard": targets.measure_extreme_suites,
    "lucky": targets.measure_high_baselines,
    "speed": targets.measure_decision_time,
    "changes": limits.measure_changes,
    "scores": limits.measure_scores,
    "shocks": limits.measure_shocks,
    "honesty": limits.measure_bias,
    "paired-design": paired_targets.measure_design_profiles,
    "paired-held-out": paired_targets.measure_held_out_profiles,
    "paired-hard": paired_targets.measure_extreme_suites,
    "paired-replay": paired_targets.measure_replay,
    "paired-settings": paired_targets.measure_settings,
    "metrics-alpha": metric_targets.measure_shared_alpha,
    "metrics-classes": metric_targets.measure_class_drops,
    "metrics-latency": metric_targets.measure_latency_shocks,
}
QUICK_SECTIONS = (
    "design",
    "held-out",
    "hard",
    "lucky",
    "speed",
    "scores",
    "paired-design",
    "paired-held-out",
    "paired-hard",
    "paired-replay",
    "paired-settings",
    "metrics-alpha",
    "metrics-classes",
    "metrics-latency",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    parser.add_argument("--replicates", type=int, help="2,000 by default, and 200 with --quick")
    parser.add_argument("--quick", action="store_true", help="fewer suites and replicates, in under a minute")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="the sections to run")
    parser.add_argument("--chart", type=Path, help="where the design section writes its SVG")
    args = parser.parse_args()
    if args.replicates is not None and args.replicates < 2:
        parser.error("--replicates must be at least 2")

    report = BenchmarkReport(args.replicates or (200 if args.quick else 2000), args.quick)
    sections = SECTIONS | {"design": partial(targets.measure_design_profiles, chart_path=args.chart)}
    for name in args.only or (QUICK_SECTIONS if args.quick else SECTIONS):
        sections[name](report)
    print("\n### Targets missed\n")
    print("\n".join(f"- {miss}" for miss in report.misses) or "None.")
    return int(report.has_significant_miss)


if __name__ == "__main__":
    sys.exit(main())
