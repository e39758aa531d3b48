"""The holdout ledger: a suite's frozen split assignments and the usage history of each case."""

from typing import Literal

from msgspec import Struct

Split = Literal["dev", "validation", "holdout"]

SPLITS: tuple[Split, ...] = ("dev", "validation", "holdout")
DEV, VALIDATION, HOLDOUT = SPLITS


class SplitAssignment(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    split: Split
    cluster: str | None = None
    inputs: str


class InputUsage(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The usage history of one input. Each tuple is sorted, and entries are never removed."""

    ids: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    """The splits that the input ran in, excluding the holdout."""
    incumbents: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()


class HoldoutFirstRun(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The first run of a system on a holdout."""

    variant: str
    run: str
    commit: str | None = None


class HoldoutLedger(Struct, frozen=True, kw_only=True):
    cases: dict[str, SplitAssignment] = {}
    """Keyed by case id."""
    seen: dict[str, InputUsage] = {}
    """Keyed by the digest of the vars. An entry is retained after its case is removed."""
    systems: dict[str, HoldoutFirstRun] = {}
    """Keyed by the digest of a variant's configuration and code."""
    var_names: frozenset[tuple[str, ...]] = frozenset()
    """The var name sets of the cases in `seen`, used to recognize a case after a var is added."""


class SplitSummary(Struct, frozen=True, kw_only=True):
    name: Split
    cases: int
    clusters: int
    seen: int


class SplitsSummary(Struct, frozen=True, kw_only=True):
    suite: str
    ledger: str | None
    """`None` until the splits are frozen."""
    splits: list[SplitSummary]
    incumbents: list[HoldoutFirstRun]
    candidates: list[HoldoutFirstRun]
    exposed: list[str]
    """The ids of holdout cases that have run in another split."""
    spent: bool
    changes: list[str]
    """The differences between the suite and the frozen split assignments."""
