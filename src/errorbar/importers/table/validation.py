"""Reject an ambiguous table: repeats that may be distinct cases, or one name with two spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

from errorbar.errors import InputError
from errorbar.importers.run_builder import RunBuilder, SystemTrials
from errorbar.importers.table.columns import ColumnLayout
from errorbar.parsing.location import SourceLocation


def check_repeats(layout: ColumnLayout, builder: RunBuilder, first_repeat: InputError | None) -> None:
    """Sort the trials, and reject repeated rows that may be distinct cases.

    `first_repeat` is the error for the first row that repeats a case, if there is no trial column.
    """
    counts: Counter[int] = Counter()
    has_trial_labels = any(len(system.slots) > 1 for system in builder.systems.values())
    for system in builder.systems.values():
        builder.unordered = not system.sort_trials() or builder.unordered
        counts.update(filter(None, map(len, system.trials)))
    roles = layout.roles
    if first_repeat:
        builder.unordered = True
        if "trial" not in layout.row_order_roles:
            if counts[1] > counts.total() / 2:
                raise first_repeat
            builder.notes.append("No column numbers the trials, so rows of the same case are its repeats.")
    is_inferred = all(role in roles and role not in layout.explicit_columns for role in ("case", "trial"))
    # An id for each row would make every repeat look like a new case, and the intervals too narrow.
    if is_inferred and has_trial_labels and counts.keys() <= {1} and roles["trial"] != roles.get("seed"):
        raise builder.location.make_error(
            f"{layout.get_column_name('trial')!r} is a trial column, "
            f"but no {layout.get_column_name('case')!r} value is repeated. "
            "Name the column that repeats share with --column case=NAME."
        )


# Whitespace, zero-width characters, terminal color codes, bold markup and a trailing period.
_FORMATTING = re.compile(r"[\s\u200b-\u200d\u2060\ufeff]+|\x1b\[[\d;]*m|\*\*|</?b>|&nbsp;|\.$")


def check_spellings(builder: RunBuilder) -> None:
    """Reject systems, clusters, splits and case ids that differ only in spelling.

    Call this before `SystemTrials.sort_trials`, which discards the trial labels.
    """
    names_by_role: dict[str, Collection[str]] = {
        "systems": builder.systems,
        "clusters": dict.fromkeys(case.cluster for case in builder.cases if case.cluster),
        "splits": dict.fromkeys(case.split for case in builder.cases if case.split),
    }
    for role, names in names_by_role.items():
        reject_collisions(role, names, builder.location)
    case_ids = [case.id for case in builder.cases]
    collisions = _find_collisions(case_ids)
    for first, second in collisions:
        # A suite that tests case sensitivity has such ids on purpose, and runs each of them in full.
        if not any(_has_both_cases(system, first, second) for system in builder.systems.values()):
            raise builder.location.make_error(
                _describe_collision("case ids", case_ids[first], case_ids[second])
            )
    for first, second in collisions[:1]:
        builder.notes.append(
            f"Case ids that differ only by letter case or spacing, such as {case_ids[first]!r} and "
            f"{case_ids[second]!r}, each have their own trials and are read as different cases."
        )


def reject_collisions(role: str, names: Collection[str], location: SourceLocation) -> None:
    """Raise an `InputError` at `location` if two of the distinct `names` are spellings of one name."""
    for indexes in _find_collisions(names)[:1]:
        raise location.make_error(_describe_collision(role, *(list(names)[index] for index in indexes)))


def _find_collisions(names: Collection[str]) -> list[tuple[int, int]]:
    """Return the index pairs of the `names` that are equal after normalization."""
    first_indexes: dict[str, int] = {}
    collisions = []
    for index, name in enumerate(names):
        key = _FORMATTING.sub("", unicodedata.normalize("NFKC", name).casefold())
        if (first := first_indexes.setdefault(key, index)) != index:
            collisions.append((first, index))
    return collisions


def _has_both_cases(system: SystemTrials, first: int, second: int) -> bool:
    first_slots, second_slots = system.get_trials_by_slot(first), system.get_trials_by_slot(second)
    if system.slots:
        return not first_slots.keys().isdisjoint(second_slots)
    return len(first_slots) == len(second_slots) > 0


def _describe_collision(role: str, first: str, second: str) -> str:
    # Composed and decomposed accents look identical unless they are escaped.
    quote = ascii if unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", second) else repr
    return (
        f"the {role} {quote(first)} and {quote(second)} differ only by letter case, spacing or formatting. "
        "Use one spelling if they are the same, or rename one if they are not."
    )
