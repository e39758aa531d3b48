"""Assign cases to splits, and select the splits, cases, providers and prompts that flags name."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from errorbar.errors import InputError, format_suggestion
from errorbar.records.ledger import DEV, HOLDOUT, SPLITS, VALIDATION, Split
from errorbar.suite.model import Case


def select_splits(cases: list[Case], requested_splits: Sequence[Split]) -> tuple[list[Case], list[Case]]:
    """Partition `cases` into those in the selected splits and the rest. The holdout must be requested."""
    present_splits = {case.split for case in cases}
    for split in requested_splits:
        if split not in present_splits:
            raise InputError(f"--split: no case has 'split: {split}'.")
    selected_splits = set(requested_splits) or present_splits - {HOLDOUT}
    if not selected_splits:
        raise InputError("every case is in the holdout, which runs only with --split holdout.")
    return [case for case in cases if case.split in selected_splits], [
        case for case in cases if case.split not in selected_splits
    ]


def select_cases(
    cases: list[Case], filters: Sequence[str], tags: Sequence[str], other_split_cases: Sequence[Case]
) -> list[Case]:
    """Return the cases whose id matches any of `filters` and that have any of `tags`."""
    for pattern in filters:
        if not any(_matches_filter(case.id, pattern) for case in cases):
            _reject_other_split_matches(
                f"--filter: {pattern!r}",
                [case for case in other_split_cases if _matches_filter(case.id, pattern)],
            )
            hint = format_suggestion(pattern, (case.id for case in cases[:1000]))
            raise InputError(f"--filter: no case id matches {pattern!r}. {hint}")
    if tags:
        known = {tag for case in cases for tag in case.tags}
        for tag in (tag for tag in tags if tag not in known):
            _reject_other_split_matches(
                f"--tag: {tag!r}", [case for case in other_split_cases if tag in case.tags]
            )
        _require_known_names("--tag", tags, known)
        cases = [case for case in cases if not set(tags).isdisjoint(case.tags)]
    if filters:
        cases = [case for case in cases if any(_matches_filter(case.id, pattern) for pattern in filters)]
    if not cases:
        raise InputError("no case matches both --filter and --tag.")
    return cases


def _reject_other_split_matches(selector: str, matching_cases: Sequence[Case]) -> None:
    if matching_cases:
        raise InputError(f"{selector} matches only cases that run with --split {matching_cases[0].split}.")


def select_by_name[T](
    flag: str, requested_names: Sequence[str], items: Sequence[T], get_name: Callable[[T], str]
) -> list[T]:
    _require_known_names(flag, requested_names, set(map(get_name, items)))
    return [item for item in items if not requested_names or get_name(item) in requested_names]


def _require_known_names(flag: str, requested_names: Sequence[str], known: set[str]) -> None:
    for name in requested_names:
        if name not in known:
            raise InputError(f"{flag}: the suite has no {name!r}. {format_suggestion(name, known)}")


def _matches_filter(case_id: str, pattern: str) -> bool:
    return pattern in case_id or fnmatchcase(case_id, pattern)


_SPLIT_ALIASES: dict[str, Split] = {name: name for name in SPLITS}
_SPLIT_ALIASES |= {"development": DEV, "val": VALIDATION, "valid": VALIDATION, "heldout": HOLDOUT}
_DATASET_SPLIT_NAMES = ("train", "test")


def _normalize_split_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def parse_split_names(names: Sequence[str]) -> tuple[Split, ...]:
    """Return the splits for the `--split` values `names`, in the order of `SPLITS`."""
    for name in names:
        if _normalize_split_name(name) not in _SPLIT_ALIASES:
            raise InputError(f"--split: there is no split {name!r}. {format_suggestion(name, SPLITS)}")
    requested_splits = {_SPLIT_ALIASES[_normalize_split_name(name)] for name in names}
    return tuple(split for split in SPLITS if split in requested_splits)


def assign_splits(
    cases: list[Case], split_names: Sequence[str], aliases: Mapping[str, Split], is_var: bool
) -> list[Case]:
    """Assign a split to every case if any case names one, with `DEV` as the default.

    `split_names` has each case's `split` value as written, or an empty string.
    """
    known = _SPLIT_ALIASES | {_normalize_split_name(name): split for name, split in aliases.items() if name}
    normalized_names = {name: _normalize_split_name(name) for name in set(split_names)}
    names = set(normalized_names.values())
    # A constant `train` or `test` column is no partition, and one that a template reads is data.
    is_data_column = is_var or (len(names) == 1 and names.issubset(_DATASET_SPLIT_NAMES))
    if not any(normalized_names) or (is_data_column and names.isdisjoint(known)):
        return cases
    for case, name in zip(cases, split_names, strict=True):
        if name and normalized_names[name] not in known:
            raise case.location.get_child("split").make_error(
                f"the case {case.id!r} has the split {name!r}. Write dev, validation or holdout, "
                "or map other names in the suite, as in 'splits: {train: dev, test: holdout}'."
            )
    cases = [
        replace(case, split=known[normalized_names[name]] if name else DEV)
        for case, name in zip(cases, split_names, strict=True)
    ]
    _reject_split_leakage(cases)
    return cases


def is_holdout(value: Any) -> bool:
    return isinstance(value, str) and _SPLIT_ALIASES.get(_normalize_split_name(value)) == HOLDOUT


def _reject_split_leakage(cases: list[Case]) -> None:
    """Raise `InputError` if a cluster spans splits, or a holdout case's inputs occur in another split."""
    by_cluster: dict[str, Case] = {}
    by_inputs: dict[str, Case] = {}
    for case in cases:
        if case.cluster and (first_case := by_cluster.setdefault(case.cluster, case)).split != case.split:
            raise case.location.make_error(
                f"the cluster {case.cluster!r} is in two splits: "
                f"{first_case.id!r} is in {first_case.split}, and {case.id!r} in {case.split}. "
                "Information would leak between the splits, so put both in one."
            )
        first_case = by_inputs.setdefault(case.inputs_digest, case)
        if (first_case.split == HOLDOUT) != (case.split == HOLDOUT):
            raise case.location.make_error(
                f"{case.id!r} in {case.split} has the same vars as {first_case.id!r} in {first_case.split}, "
                "which leaks the holdout. Remove one, or put them in one split."
            )
