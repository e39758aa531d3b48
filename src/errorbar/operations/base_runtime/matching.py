"""Match head's variants and vars with those of the base, across renames."""

from collections.abc import Mapping, Sequence
from typing import Any

from errorbar.errors import InputError
from errorbar.operations.base_runtime.protocol import VariantKey
from errorbar.records.digest import encode_canonical_json
from errorbar.suite import Case
from errorbar.templates import format_as_text


def match_variants(
    head_variants: Sequence[VariantKey], base_variants: Sequence[VariantKey], *, is_filtered: bool
) -> tuple[dict[str, VariantKey], list[str]]:
    """Return the base variant for each name in `head_variants` that has one, and notes on the differences."""
    base_by_name = {variant.name: variant for variant in base_variants}
    matches = {head.name: base_by_name[head.name] for head in head_variants if head.name in base_by_name}
    unmatched_bases = [base for base in base_variants if base.name not in matches]
    notes = []
    for head in head_variants:
        if head.name in matches:
            continue
        if not unmatched_bases:
            notes.append(f"The base has no variant {head.name!r}, so it is not compared.")
            continue
        candidate_lists = (
            unmatched_bases,
            [base for base in unmatched_bases if base.provider_id == head.provider_id],
            [base for base in unmatched_bases if base.prompt_id == head.prompt_id],
        )
        base = next((candidates[0] for candidates in candidate_lists if len(candidates) == 1), None)
        if base is None:
            names = ", ".join(repr(base.name) for base in unmatched_bases)
            raise InputError(
                f"the variant {head.name!r} could replace any of {names}. Rename one variant at a time."
            )
        matches[head.name] = base
        notes.append(f"The variant {head.name!r} is compared with the base's {base.name!r}.")
    if not is_filtered:
        notes += [
            f"The base's variant {base.name!r} was removed."
            for base in unmatched_bases
            if base not in matches.values()
        ]
    return matches, notes


def restore_dropped_vars(head_cases: Sequence[Case], base_cases: Sequence[Case]) -> dict[str, dict[str, Any]]:
    """Return the vars for the base by case id, where head dropped a var or edited a shared one.

    A renamed var gets head's value. A removed var gets its value in the base's case with the same inputs.
    """
    head_values, base_values = _collect_values(head_cases), _collect_values(base_cases)
    dropped_names = base_values.keys() - head_values.keys()
    edited_vars = find_edited_shared_vars(head_cases, base_cases)
    if not (dropped_names or edited_vars):
        return {}
    new_names = {}
    for old_name in sorted(dropped_names):
        candidates = [
            name
            for name in head_values.keys() - base_values.keys()
            if len(base_values[old_name] & head_values[name]) * 2 > len(base_values[old_name])
        ]
        if len(candidates) == 1:
            new_names[old_name] = candidates[0]
    removed_names = dropped_names - new_names.keys()
    shared_names = sorted(base_values.keys() - removed_names)

    def encode_shared_vars(variables: Mapping[str, Any]) -> bytes:
        return encode_canonical_json([format_as_text(variables.get(name)) for name in shared_names])

    base_by_inputs: dict[bytes, list[Case]] = {}
    for case in base_cases:
        base_by_inputs.setdefault(encode_shared_vars(case.vars), []).append(case)
    # A var with one value in all the base's cases is a default, which also applies to a new case.
    constants = {
        name: base_cases[0].vars[name]
        for name in removed_names
        if len(base_values[name]) == 1 and all(name in case.vars for case in base_cases)
    }
    vars_by_case = {}
    for case in head_cases:
        variables = case.vars | {old: case.vars[new] for old, new in new_names.items() if new in case.vars}
        variables |= edited_vars
        twins = base_by_inputs.get(encode_shared_vars(variables), [])
        twins = [twin for twin in twins if twin.id == case.id] or twins
        removed = (
            {name: twins[0].vars[name] for name in removed_names & twins[0].vars.keys()} if twins else {}
        )
        vars_by_case[case.id] = variables | constants | removed
    return vars_by_case


def find_edited_shared_vars(head_cases: Sequence[Case], base_cases: Sequence[Case]) -> dict[str, Any]:
    """Return the base's value of each var that has one value in all cases, and another in all of head's.

    Such a var, for example a system prompt under `defaults`, is part of the system and not of a case.
    """
    if min(len(head_cases), len(base_cases)) < 2:
        return {}
    head_values, base_values = _collect_values(head_cases), _collect_values(base_cases)
    return {
        name: base_cases[0].vars[name]
        for name, values in base_values.items()
        if all(name in case.vars for case in (*head_cases, *base_cases))
        and len(values) == len(head_values[name]) == 1
        and values != head_values[name]
    }


def _collect_values(cases: Sequence[Case]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for case in cases:
        for name, value in case.vars.items():
            values.setdefault(name, set()).add(format_as_text(value))
    return values
