"""Match the variants and cases of a base and a head."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from statistics import fmean
from typing import Any

from msgspec import Struct

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.errors import InputError
from errorbar.records.comparison import SettingChange
from errorbar.records.digest import encode_canonical_json
from errorbar.records.gate_decision import Measure
from errorbar.records.git_base import BASE_SUFFIX
from errorbar.records.snapshot import CaseOutcomes, Snapshot, VariantOutcomes


class VariantPairing(Struct, frozen=True, kw_only=True):
    """A base variant and a head variant, with their cases matched."""

    base: VariantOutcomes
    head: VariantOutcomes
    shared: list[tuple[CaseOutcomes, CaseOutcomes]]
    """Cases that test the same thing on both sides."""
    edited: list[tuple[CaseOutcomes, CaseOutcomes]]
    added: list[str]
    removed: list[str]
    measures: list[Measure]
    """Scores can fall while every trial still passes, so with partial credit both measures are tested."""
    clustered: bool


def pair_snapshots(base: Snapshot, head: Snapshot, *, unpaired: bool = False) -> list[VariantPairing]:
    """Return a pairing for each variant on both sides. Raise `InputError` if nothing is comparable.

    With `unpaired`, sides that share no case are comparable too.
    """
    # Fingerprints from different tools are not comparable.
    by_content = base.tool == head.tool
    pairings = [
        pair_cases(*sides, by_content=by_content) for sides in _pair_variants(base.variants, head.variants)
    ]
    if not pairings:
        head_names, base_names = (
            ", ".join(variant.name for variant in side.variants) for side in (head, base)
        )
        raise InputError(
            f"no variant of {base.title} ({base_names}) matches one here ({head_names}). "
            "Pick one with RUN#NAME."
        )
    for pairing in pairings:
        if not pairing.shared and (pairing.edited or not unpaired):
            if pairing.edited:
                case_ids = [case.id for _, case in pairing.edited]
                raise InputError(
                    f"no case of {head.label} can be compared with {base.title}: the checks, the judge or "
                    f"the inputs changed in {format_count(len(case_ids), 'case')} "
                    f"({format_name_list(case_ids)}). Undo the edit, or bring the base up to date. "
                    "For a baseline: errorbar baseline record --update"
                )
            raise InputError(
                f"{base.title} and {head.label} have no case in common. To compare different cases, use "
                "'errorbar diff --method unpaired'. To replace a baseline: errorbar baseline record"
            )
    return pairings


def _pair_variants(
    base: Sequence[VariantOutcomes], head: Sequence[VariantOutcomes]
) -> list[tuple[VariantOutcomes, VariantOutcomes]]:
    def get_unique_config(variant: VariantOutcomes) -> Hashable:
        unique = all(sum(other.config == variant.config for other in side) == 1 for side in (base, head))
        return encode_canonical_json(variant.config) if unique and variant.config else None

    base_ids = set(map(id, base))
    # A prompt without an id is named by its index, so its text takes precedence over its name.
    keys: list[Callable[[VariantOutcomes], Hashable]] = [
        lambda variant: variant.name if id(variant) in base_ids else variant.name + BASE_SUFFIX,
        lambda variant: (variant.name, encode_canonical_json(variant.config)),
        get_unique_config,
        attrgetter("name"),
    ]
    pairs, base_left, head_left = _match_by_keys(base, head, keys)
    if len(base_left) == len(head_left) == 1:
        pairs.append((base_left[0], head_left[0]))
    return pairs


def pair_cases(base: VariantOutcomes, head: VariantOutcomes, *, by_content: bool = True) -> VariantPairing:
    by_id = [attrgetter("id")]
    keys = [attrgetter("id", "fingerprint"), attrgetter("fingerprint")] if by_content else by_id
    shared, base_left, head_left = _match_by_keys(base.cases, head.cases, keys)
    if by_content and base_left and head_left:
        equivalent, base_left, head_left = _match_by_read_vars(base_left, head_left)
        shared += equivalent
    same_id_pairs, removed, added = _match_by_keys(base_left, head_left, [*by_id, _fold_id])
    # If one side has no fingerprint, cases can only be matched by id.
    edited = [pair for pair in same_id_pairs if pair[0].fingerprint and pair[1].fingerprint]
    shared += [pair for pair in same_id_pairs if not (pair[0].fingerprint and pair[1].fingerprint)]
    measures: list[Measure] = ["pass rate", "score"] if base.scored or head.scored else ["pass rate"]
    return VariantPairing(
        base=base,
        head=head,
        shared=shared,
        edited=edited,
        added=[case.id for case in added],
        removed=[case.id for case in removed],
        measures=["score"] if base.only_scores or head.only_scores else measures,
        clustered=any(case.cluster is not None for case in base.cases + head.cases),
    )


def match_removed_with_added(pairing: VariantPairing) -> list[tuple[CaseOutcomes, CaseOutcomes]]:
    """Pair the worst removed cases with the best added ones, in the order of their rates.

    A case that is renamed and edited at once appears as one removed and one added. This is the most favorable
    matching, so its drop is a lower bound over all possible renamings.
    """

    def rank_cases(cases: Sequence[CaseOutcomes], ids: set[str]) -> list[CaseOutcomes]:
        graded = (case for case in cases if case.id in ids and case.graded)
        return sorted(graded, key=lambda case: (case.passed / case.graded, fmean(case.get_values("score"))))

    removed = rank_cases(pairing.base.cases, set(pairing.removed))
    added = rank_cases(pairing.head.cases, set(pairing.added))
    return list(zip(removed, added[max(0, len(added) - len(removed)) :], strict=False))


def _fold_id(case: CaseOutcomes) -> str:
    return " ".join(case.id.casefold().split())


def _match_by_read_vars(
    base: list[CaseOutcomes], head: list[CaseOutcomes]
) -> tuple[list[tuple[CaseOutcomes, CaseOutcomes]], list[CaseOutcomes], list[CaseOutcomes]]:
    """Pair cases that differ only in vars that no template, check or function read in the base's trials.

    The base's outcomes cannot depend on such a var, so they still hold for the head's case.
    """
    groups = defaultdict(list)
    for case in base:
        groups[case.read_vars if case.template_fingerprint else None].append(case)
    pairs, unmatched = [], []
    for read_vars, cases in groups.items():
        if read_vars is not None:
            keys = [partial(_get_read_vars_key, read_vars, with_id) for with_id in (True, False)]
            matched, cases, head = _match_by_keys(cases, head, keys)
            pairs += matched
        unmatched += cases
    return pairs, unmatched, head


def _get_read_vars_key(read_vars: tuple[str, ...], with_id: bool, case: CaseOutcomes) -> Hashable:
    digests = map((case.var_digests or {}).get, read_vars)
    return case.id if with_id else None, case.template_fingerprint, *digests


def _match_by_keys[T](
    base: Sequence[T], head: Sequence[T], keys: Sequence[Callable[[T], Hashable]]
) -> tuple[list[tuple[T, T]], list[T], list[T]]:
    """Match items by each of `keys` in turn, ignoring `None` keys.

    Return the pairs in the head's order, then the unmatched items of `base` and of `head`.
    """
    if list(map(keys[0], base)) == list(map(keys[0], head)):
        return list(zip(base, head, strict=True)), [], []
    base_index_by_head: dict[int, int] = {}
    base_left, head_left = list(range(len(base))), list(range(len(head)))
    for key in keys:
        indices_by_key = defaultdict(list)
        for index in reversed(base_left):
            indices_by_key[key(base[index])].append(index)
        indices_by_key.pop(None, None)
        for index in head_left:
            if candidates := indices_by_key.get(key(head[index])):
                base_index_by_head[index] = candidates.pop()
        matched_indices = set(base_index_by_head.values())
        base_left = [index for index in base_left if index not in matched_indices]
        head_left = [index for index in head_left if index not in base_index_by_head]
    pairs = [(base[base_index_by_head[index]], head[index]) for index in sorted(base_index_by_head)]
    return pairs, [base[index] for index in base_left], [head[index] for index in head_left]


def diff_settings(
    base: dict[str, Any], head: dict[str, Any], *, stated_only: bool = False
) -> list[SettingChange]:
    """Return the settings that differ. With `stated_only`, ignore those that one side lacks."""
    before, after = dict(_flatten_config(base)), dict(_flatten_config(head))
    return [
        SettingChange(name, before.get(name), after.get(name))
        for name in sorted(before.keys() & after.keys() if stated_only else before | after)
        if before.get(name) != after.get(name)
    ]


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{name}.")
        else:
            yield prefix + name, list(value) if isinstance(value, tuple) else value
