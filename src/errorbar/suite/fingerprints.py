"""Compute the digests that identify a case's inputs and checks across runs."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from errorbar.checks import Assertion, Judge
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.tables import fold_column_name
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.suite.model import ConversationTurn
from errorbar.suite.prompts import INPUT_VARS
from errorbar.templates import find_template_variables, format_as_text

normalize_var_name = lru_cache(maxsize=4096)(fold_column_name)


def normalize_var_names(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {normalize_var_name(name): value for name, value in variables.items()}


def compute_inputs_digest(variables: Mapping[str, Any]) -> str:
    # Normalize names and convert values to text, so that a case has one digest in a table and in YAML.
    return compute_digest(
        encode_canonical_json(
            sorted([(normalize_var_name(name), format_as_text(value)) for name, value in variables.items()])
        )
    )


class CaseContent(Struct, gc=False):
    """The parts of a case that its fingerprints depend on."""

    variables: dict[str, Any]
    inputs: dict[str, Any]
    """`variables`, plus the rendered turns and the tool results."""
    inputs_digest: str
    tool_results: dict[str, Any]
    assertions: tuple[Assertion, ...]
    turns: list[ConversationTurn]
    check_identities: list[str]
    threshold: float | None


class CaseFingerprinter:
    """Computes the fingerprints of a suite's cases, and caches what cases with the same checks share."""

    def __init__(self, judges: Mapping[str, Any], used_vars: Collection[str], *, has_prompts: bool) -> None:
        self._judges = judges
        self._has_prompts = has_prompts
        self._template_vars = {*used_vars, *(() if has_prompts else INPUT_VARS)}
        self._check_properties: dict[tuple[str, ...], tuple[list[Any], bool]] = {}

    def compute_fingerprints(
        self, content: CaseContent, case_id: str, location: SourceLocation
    ) -> tuple[str, str | None, dict[str, str] | None]:
        """Return a case's `fingerprint`, `template_fingerprint` and `var_digests`.

        The template fingerprint excludes the vars that no template reads, and `var_digests` has a digest of
        each. Both are `None` if a check or the system under test may read those vars in another way.
        """
        variables, assertions, turns = content.variables, content.assertions, content.turns
        if (cache_key := tuple(content.check_identities)) not in self._check_properties:
            self._check_properties[cache_key] = (
                _list_judge_identities(assertions, turns, self._judges, case_id, location),
                _may_read_any_var(assertions, turns),
            )
        judge_identities, may_read_any_var = self._check_properties[cache_key]
        check_identity = [sorted(content.check_identities), content.threshold, *judge_identities]
        fingerprint = compute_digest(encode_canonical_json([content.inputs_digest, *check_identity]))

        # With no prompt, a single var is the input, and a judge receives every var.
        is_implicit_input = not self._has_prompts and not turns and not variables.keys() & INPUT_VARS
        if may_read_any_var or (is_implicit_input and (len(variables) == 1 or judge_identities != [None])):
            return fingerprint, None, None
        unused_vars = variables.keys() - self._template_vars
        if content.tool_results:
            unused_vars.difference_update(find_template_variables(content.tool_results))
        if not unused_vars:
            return fingerprint, fingerprint, None
        template_inputs = {name: value for name, value in content.inputs.items() if name not in unused_vars}
        return (
            fingerprint,
            compute_digest(encode_canonical_json([compute_inputs_digest(template_inputs), *check_identity])),
            {name: compute_digest(format_as_text(variables[name]).encode()) for name in unused_vars},
        )


def _may_read_any_var(assertions: tuple[Assertion, ...], turns: list[ConversationTurn]) -> bool:
    groups = (assertions, *(turn.assertions for turn in turns))
    return any(assertion.check.may_read_any_var() for group in groups for assertion in group)


def _list_judge_identities(
    assertions: tuple[Assertion, ...],
    turns: list[ConversationTurn],
    judges: Mapping[str, Any],
    case_id: str,
    location: SourceLocation,
) -> list[Any]:
    """Return the identities of the judges that a case uses, or `[None]` if it uses none.

    Raise `InputError` if the case has no checks, or a list of checks has no positive weight.
    """
    groups = [group for group in (assertions, *(turn.assertions for turn in turns)) if group]
    if not groups or not all(any(assertion.check.weight > 0 for assertion in group) for group in groups):
        description = "only checks of weight 0" if groups else "no checks"
        raise location.make_error(
            f"the case {case_id!r} has {description}. Add one under 'assert', or under 'defaults'."
        )
    roles = sorted(
        {
            assertion.check.model_role
            for group in groups
            for assertion in group
            if isinstance(assertion.check, Judge)
        }
    )
    return [judges.get(role) for role in roles] or [None]
