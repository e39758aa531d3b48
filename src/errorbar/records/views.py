"""The input of the HTML pages: a report and its trials."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from errorbar.records.estimates import Estimate
from errorbar.records.report import Report
from errorbar.records.run import Run, TrialDetail
from errorbar.records.snapshot import CaseOutcomes


class IndexReader(Protocol):
    def get[T](self, name: str, value_type: type[T]) -> T: ...


class TrialTextReader(Protocol):
    """Reads the text fields of a stored run, one case at a time."""

    def preload(self) -> None:
        """Build or open the index now, instead of on the first read."""

    def get_preview(self, case: str) -> str:
        """Return a truncated rendering of the vars of `case`."""

    def read_vars(self, case: str) -> dict[str, Any]: ...

    def read_trial(self, variant: str, case: str, index: int) -> TrialDetail | None: ...

    def get_trial_outcomes(self, variant: str, case: str) -> Mapping[int, str]:
        """Return the outcome of each trial of `variant` and `case`, by trial index."""

    def search_cases(self, query: str, variants: list[str]) -> set[str]:
        """Return the ids of the cases whose preview or outputs contain `query`, which must be lowercase."""

    @property
    def search_limit(self) -> int | None:
        """The number of characters of each output that a search covers, or `None` if there is no limit."""


class ComparisonSides(Struct, frozen=True, kw_only=True):
    """The base and head estimates of one comparison, on the compared cases."""

    base: Estimate
    head: Estimate
    partners: dict[str, CaseOutcomes]
    """The base case paired with each head case id."""


class ReportView(Struct, frozen=True, kw_only=True):
    report: Report
    run: Run | None = None
    texts: TrialTextReader | None = None
    base_texts: TrialTextReader | None = None
    sides: dict[str, ComparisonSides] = {}
    """Keyed by head variant name."""
    parts: IndexReader | None = None
    """Precomputed page data. If set, `report` and `run` contain no cases."""
