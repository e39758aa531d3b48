"""Determine from a ledger which cases have been used, and whether the holdout is exhausted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from errorbar.records.ledger import DEV, HOLDOUT, HoldoutLedger, InputUsage, SplitAssignment

_UNUSED = InputUsage()


class HoldoutStatus(Struct, frozen=True, kw_only=True):
    """The recorded uses of the cases that are currently in the holdout."""

    incumbents: tuple[str, ...]
    candidates: tuple[str, ...]
    exposed: list[str]
    """The ids of the holdout cases that have run in another split."""
    unaccepted: list[str]
    """The exposed cases that have not yet run in the holdout."""

    @property
    def spent(self) -> bool:
        # Two branches can each have recorded a different incumbent.
        return bool(self.exposed) or len(self.candidates) + len(self.incumbents[1:]) > 1


def merge_uses(uses: Iterable[InputUsage]) -> InputUsage:
    columns = zip(*map(astuple, {_UNUSED, *uses}), strict=True)
    ids, splits, incumbents, candidates = (tuple(sorted(set().union(*column))) for column in columns)
    return InputUsage(ids=ids, splits=splits, incumbents=incumbents, candidates=candidates)


def add_uses(ledger: HoldoutLedger, uses: Iterable[tuple[str, InputUsage]]) -> HoldoutLedger:
    seen = dict(ledger.seen)
    for inputs, use in uses:
        before = seen.get(inputs, use)
        seen[inputs] = use if before == use else merge_uses([before, use])
    return replace(ledger, seen=seen)


def merge_ledgers(ledger: HoldoutLedger, other: HoldoutLedger) -> HoldoutLedger:
    """Return the cases of `ledger` with the recorded uses of both ledgers."""
    merged = replace(
        ledger, systems=other.systems | ledger.systems, var_names=ledger.var_names | other.var_names
    )
    return add_uses(merged, other.seen.items())


def inherit_uses(
    ledger: HoldoutLedger, source: HoldoutLedger, get_previous_digests: Callable[[str], Iterable[str]]
) -> HoldoutLedger:
    """Copy to each case the uses that `source` records for its id, its vars or its previous digests.

    They are stored under the current id and vars, so that a later edit of either cannot remove them.
    """
    by_id = defaultdict(list)
    for seen in source.seen.values():
        for case_id in seen.ids:
            by_id[case_id].append(seen)
    uses = []
    for case_id, case in ledger.cases.items():
        digests = (case.inputs, *get_previous_digests(case_id))
        if matching_uses := {
            *by_id[case_id],
            *(source.seen[digest] for digest in digests if digest in source.seen),
        }:
            use = matching_uses.pop() if len(matching_uses) == 1 else merge_uses(matching_uses)
            uses.append((case.inputs, replace(use, ids=(case_id,))))
    system_keys = {key for _, use in uses for key in (*use.incumbents, *use.candidates)}
    systems = {key: source.systems[key] for key in system_keys} | ledger.systems
    return add_uses(replace(ledger, systems=systems), uses)


def get_holdout_status(ledger: HoldoutLedger) -> HoldoutStatus:
    holdout_uses = {
        case_id: ledger.seen.get(case.inputs, _UNUSED)
        for case_id, case in ledger.cases.items()
        if case.split == HOLDOUT
    }
    combined_use = merge_uses(holdout_uses.values())
    exposed = [case_id for case_id, seen in holdout_uses.items() if seen.splits]
    return HoldoutStatus(
        incumbents=tuple(key for key in combined_use.incumbents if key not in combined_use.candidates),
        candidates=combined_use.candidates,
        exposed=exposed,
        unaccepted=[
            name for name in exposed if not holdout_uses[name].candidates + holdout_uses[name].incumbents
        ],
    )


def describe_split_changes(
    frozen: Mapping[str, SplitAssignment], current: Mapping[str, SplitAssignment]
) -> Iterator[str]:
    """Describe each change that needs confirmation. Dev cases may be added, edited and removed freely."""
    for case_id in sorted(frozen.keys() | current.keys()):
        old, new = frozen.get(case_id), current.get(case_id)
        if old and new:
            if old.split != new.split:
                yield f"{case_id!r} moved from {old.split} to {new.split}"
            elif old.cluster != new.cluster:
                yield f"{case_id!r} moved from the cluster {old.cluster or 'none'} to {new.cluster or 'none'}"
            elif old.inputs != new.inputs and new.split != DEV:
                yield f"{case_id!r} in {new.split} was edited"
        elif old and old.split != DEV:
            yield f"{case_id!r} left {old.split}"
        elif new and new.split != DEV:
            yield f"{case_id!r} joined {new.split}"
