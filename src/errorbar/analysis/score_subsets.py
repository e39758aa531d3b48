"""Select the tags and the single cases in which a named score is tested, beside its mean over the suite.

α is divided among all tags and all cases, so testing only the most suspect ones cannot add false positives.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from errorbar.analysis.metric_estimates import MetricEstimate
from errorbar.analysis.metric_selection import Metric
from errorbar.stats.validation import Counts

SUBSET_ALPHA_FRACTION = 0.125
"""The part of a score's α that its tags take, and the part that its cases take."""
# These limits affect only cost and power. A z-score is in standard deviations of the cases' drops.
_MAX_CASES = 2
_MIN_CASE_Z_SCORE = 2
_MIN_TAG_Z_SCORE = 3


def select_score_subsets(
    estimate: MetricEstimate, rows_by_tag: Mapping[str, Counts], case_ids: list[str], *, block_broken: bool
) -> Iterator[Metric]:
    """Yield the tag and, if `block_broken`, the cases in which the score of `estimate` worsened most."""
    metric = estimate.metric
    if len(estimate.rows) < 2:
        return
    drops = estimate.compute_case_drops()
    if not (deviation := drops.std()):
        return

    def build_subset(name: str, rows: Counts, count: int) -> Metric:
        return replace(
            metric,
            subset=name,
            rows=rows,
            group_size=metric.group_size * count,
            alpha_fraction=metric.alpha_fraction * SUBSET_ALPHA_FRACTION / count,
        )

    z_scores = np.full(len(case_ids), np.nan)
    z_scores[estimate.rows] = drops / deviation
    scored_rows = {tag: rows[np.isfinite(z_scores[rows])] for tag, rows in rows_by_tag.items()}
    z_by_tag = {
        tag: z_scores[rows].sum() / np.sqrt(len(rows))
        for tag, rows in scored_rows.items()
        if 0 < len(rows) < len(estimate.rows)
    }
    if z_by_tag and z_by_tag[tag := max(z_by_tag, key=z_by_tag.__getitem__)] > _MIN_TAG_Z_SCORE:
        yield build_subset(f"tag {tag}", scored_rows[tag], len(rows_by_tag))
    for index in np.argsort(-drops, kind="stable")[: _MAX_CASES if block_broken else 0]:
        if drops[index] > max(_MIN_CASE_Z_SCORE * deviation, estimate.large_score_drop):
            row = estimate.rows[index]
            yield build_subset(f"case {case_ids[row]}", np.array([row]), len(estimate.rows))
