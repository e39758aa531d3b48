"""Build validated cases and their checks from a suite's `tests`, inline or in files."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import msgspec

from errorbar.checks import CHECKS, Assertion
from errorbar.checks.normalization import TextRule, is_blank
from errorbar.errors import InputError
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import FILE_PREFIX, extract_rows, find_files, read_rows
from errorbar.parsing.location import LocatedDict, SourceLocation
from errorbar.parsing.text_values import CellText
from errorbar.parsing.yaml_files import convert_scalars_to_text
from errorbar.records.digest import encode_canonical_json
from errorbar.suite.fingerprints import (
    CaseContent,
    CaseFingerprinter,
    compute_inputs_digest,
    normalize_var_name,
)
from errorbar.suite.model import Case, ConversationTurn
from errorbar.suite.prompts import inline_file
from errorbar.suite.selection import assign_splits, is_holdout
from errorbar.suite.spec import CaseDefaults, CaseSpec, SuiteSpec, TurnSpec
from errorbar.templates import format_as_text, is_template, render_nested_templates, render_template
lazy from errorbar.processes.transforms import OutputTransform

NEGATION_PREFIX = "not-"
_CHECK_NAMES = ("assert", "asserts", "assertion", "assertions", "check", "checks")

CheckEntry = tuple[Any, SourceLocation]


class AssertionBuilder:
    """Builds assertions from `assert` entries, with a cache of the entries that render identically."""

    def __init__(self, suite_directory: Path) -> None:
        self._suite_directory = suite_directory
        self._cache: dict[tuple[bytes, bytes, bool], tuple[Assertion, str]] = {}

    def build(
        self, entries: Sequence[CheckEntry], variables: Mapping[str, Any], has_typed_vars: bool = False
    ) -> tuple[tuple[Assertion, ...], list[str]]:
        """Return the assertions for `entries`, and each one's identity for the case's fingerprint.

        Without `has_typed_vars`, the strings in `variables` are table cells and may represent any type.
        """
        assertions: dict[str, Assertion] = {}
        identities = []
        for entry, location in entries:
            try:
                rendered_entry, source, rendered_json = entry, encode_canonical_json(entry), b""
                if is_template(source.decode()):
                    rendered_json = encode_canonical_json(
                        rendered_entry := render_nested_templates(entry, variables)
                    )
                if (key := (source, rendered_json, has_typed_vars)) not in self._cache:
                    _reject_null_settings(entry, rendered_entry)
                    self._cache[key] = self._build_assertion(entry, rendered_entry, location, has_typed_vars)
            except ValueError as error:
                raise location.make_error(str(error)) from None
            assertion, identity = self._cache[key]
            name, occurrence = assertion.name, 1
            while name in assertions:
                name = f"{assertion.name}#{(occurrence := occurrence + 1)}"
            assertions[name] = assertion if occurrence == 1 else msgspec.structs.replace(assertion, name=name)
            identities.append(identity)
        return tuple(assertions.values()), identities

    def _build_assertion(
        self, entry: Any, rendered_entry: Any, location: SourceLocation, has_typed_vars: bool
    ) -> tuple[Assertion, str]:
        settings = {"type": rendered_entry} if isinstance(rendered_entry, str) else rendered_entry
        templates = entry if isinstance(entry, dict) else {}
        if not isinstance(settings, dict) or not isinstance(type_name := settings.get("type"), str):
            raise ValueError("a check needs a 'type', as in {type: contains, value: Paris}.")
        check_class = CHECKS.find(type_name.removeprefix(NEGATION_PREFIX))
        if not has_typed_vars:
            names = [name for name in check_class.cell_settings if name in templates]
            settings = settings | {name: _mark_cells(templates[name], settings[name]) for name in names}
        check = convert_value(
            {key: value for key, value in settings.items() if key != "type"}, check_class, location
        )
        check.setup(self._suite_directory)
        transforms = tuple(
            OutputTransform(source, self._suite_directory) for source in check.promptfoo_transform
        )
        assertion = Assertion(
            check.name or type_name, check, type_name.startswith(NEGATION_PREFIX), transforms
        )
        if isinstance(check, TextRule) and not check.promptfoo_compat:
            _reject_blank_values(getattr(check, "value", None), templates.get("value"), assertion.negated)
        identity_settings = msgspec.to_builtins(check, enc_hook=str) | check.resolved()
        if transforms:
            identity_settings["promptfoo_transform"] = [transform.identity for transform in transforms]
        # Exclude these keys, so that a translated check and its native form have one fingerprint.
        for excluded_key in ("name", "timeout_s", "promptfoo_compat"):
            identity_settings.pop(excluded_key, None)
        return assertion, encode_canonical_json(
            [check_class.kind, assertion.negated, identity_settings]
        ).decode()


def _mark_cells(template: Any, rendered: Any) -> Any:
    """Return `rendered`, with each string that a template produced as a `CellText`."""
    if isinstance(template, dict):
        return {key: _mark_cells(item, rendered[key]) for key, item in template.items()}
    if isinstance(template, list):
        return list(map(_mark_cells, template, rendered, strict=True))
    if isinstance(template, str) and isinstance(rendered, str) and is_template(template):
        return CellText(rendered)
    return rendered


def _reject_blank_values(value: Any, template: Any, negated: bool) -> None:
    """Raise `ValueError` for expected text that is only whitespace or invisible characters.

    Such text is allowed only as a literal in `template`, to forbid it or to require a line break or tab.
    """
    literals = template if isinstance(template, list) else [template]
    for text in value if isinstance(value, list) else [value]:
        # `regex_escape` puts a backslash before a space.
        if not (isinstance(text, str) and text and is_blank(text.replace("\\ ", " "))):
            continue
        if text not in literals or (not negated and not text.strip(" ")):
            raise ValueError(f"`value` has an empty text: {text!r} is only whitespace.")


def _reject_null_settings(entry: Any, rendered_entry: Any) -> None:
    """Raise `ValueError` if a null var unsets a setting, which would silently weaken the check."""
    for name, template in entry.items() if isinstance(entry, dict) else ():
        if template is not None and rendered_entry[name] is None:
            raise ValueError(f"{name!r} is {template}, but that var has no value.")


def looks_like_checks(name: str, value: Any) -> bool:
    """Return whether the var `name` appears to be a misindented or misspelled `assert` list."""
    has_check_name = name.lower() in _CHECK_NAMES
    if isinstance(value, str):
        return name.startswith("__expected") or (has_check_name and value.lstrip("[ ").startswith("{"))
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    # These type names also occur in data, such as the field definitions of a form.
    check_types = set(CHECKS.get_builtin_names()) - {"number", "length", "python", "regex"}
    return has_check_name or any(
        str(item.get("type")).removeprefix(NEGATION_PREFIX) in check_types for item in items
    )


LocatedCaseSpec = tuple[CaseSpec, SourceLocation]

GROUPING_KEYS = ("cluster", "split")
_ROW_KEYS = ("id", "tags", "assert", "must_pass", "expect_failure", *GROUPING_KEYS)

_NO_TOOL_RESULTS: dict[str, Any] = {}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_WORD = re.compile(r"\w+")


def read_tests(
    tests: Any, suite_directory: Path, location: SourceLocation, used_vars: Collection[str]
) -> Iterator[LocatedCaseSpec]:
    """Yield each case spec with its location. `used_vars` names the vars that templates read.

    An entry of `tests` is a case, a file pattern, or the list of a data frame's records.
    """
    expected = {*_ROW_KEYS, "vars", *used_vars}
    for index, entry in enumerate(tests if isinstance(tests, list) else [tests]):
        entry_location = entry.location if isinstance(entry, LocatedDict) else location.get_child(index)
        if isinstance(entry, dict):
            yield _parse_structured_case(entry, suite_directory, entry_location), entry_location
            continue
        if isinstance(entry, list):
            tables = [(entry_location, extract_rows(entry, entry_location, expected))]
        elif isinstance(entry, str):
            tables = [
                (SourceLocation(path, 1), read_rows(path, expected, entry_location))
                for path in find_files(entry, suite_directory, entry_location)
            ]
        else:
            raise entry_location.make_error("expected a case, or a file of cases as in 'file://cases.csv'.")
        for table_location, rows in tables:
            row_location = None
            for row_location, row in rows:
                spec = (
                    _parse_structured_case(row, suite_directory, row_location)
                    if "vars" in row or _is_conversation(row.get("turns"))
                    else _parse_flat_case(row, suite_directory, row_location, used_vars)
                )
                yield spec, row_location
            if row_location is None:
                kind = "file" if isinstance(entry, str) else "table"
                raise table_location.make_error(f"the {kind} contains no cases.")


def _is_conversation(turns: Any) -> bool:
    return isinstance(turns, list) and any(isinstance(turn, dict) and "user" in turn for turn in turns)


def _parse_structured_case(
    entry: dict[str, Any], suite_directory: Path, location: SourceLocation
) -> CaseSpec:
    spec = convert_value(entry, CaseSpec, location)
    spec.vars = (
        convert_scalars_to_text(spec.vars)
        if spec.literal
        else read_vars(spec.vars, suite_directory, location.get_child("vars"))
    )
    return spec


def read_vars(variables: dict[str, Any], suite_directory: Path, location: SourceLocation) -> dict[str, Any]:
    return {
        name: inline_file(value, suite_directory, location.get_child(name))
        if type(value) is str
        else _parse_var_value(name, value, location)
        for name, value in variables.items()
    }


def _parse_flat_case(
    row: dict[str, Any], suite_directory: Path, location: SourceLocation, used_vars: Collection[str]
) -> CaseSpec:
    """Parse a table row, or a record with no `vars` key. Columns that are not case keys become vars."""
    case_settings = {key: row[key] for key in _ROW_KEYS if key in row and row[key] not in (None, "")}
    spec = convert_value(case_settings, CaseSpec, location)
    for name, value in row.items():
        if name in _ROW_KEYS and name not in used_vars:
            continue
        value = _parse_var_value(name, value, location)
        if (
            isinstance(value, str)
            and value.startswith(FILE_PREFIX)
            and _is_safe_relative_path(PurePath(value.removeprefix(FILE_PREFIX)))
        ):
            value = inline_file(value, suite_directory, location.get_child(name))
        spec.vars[name] = value
    return spec


def _is_safe_relative_path(path: PurePath) -> bool:
    # A dataset is untrusted, so it must not read `.env` or a file outside the suite's directory.
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)


def _parse_var_value(name: str, value: Any, location: SourceLocation) -> Any:
    if looks_like_checks(name, value):
        raise location.get_child(name).make_error(
            f"the var {name!r} contains checks, which would never run. "
            "Put them under 'assert', beside 'vars'."
        )
    return convert_scalars_to_text(value)


def build_cases(
    case_specs: Iterable[LocatedCaseSpec],
    suite: SuiteSpec,
    defaults_location: SourceLocation,
    suite_directory: Path,
    judges: Mapping[str, Any],
    used_vars: Collection[str],
) -> list[Case]:
    """Build and validate the cases. `judges` maps each judge role to its identity, for fingerprints."""
    builder, defaults = AssertionBuilder(suite_directory), suite.defaults
    default_entries = _list_check_entries(defaults, defaults_location)
    default_vars = read_vars(defaults.vars, suite_directory, defaults_location.get_child("vars"))
    default_tags = _parse_tags(defaults.tags)
    label_vars = [name for name in GROUPING_KEYS if name in used_vars]
    splits = []
    fingerprinter = CaseFingerprinter(judges, used_vars, has_prompts=bool(suite.prompts))
    cases: dict[str, Case] = {}
    duplicate_counts: dict[str, int] = {}
    for spec, location in case_specs:
        variables = default_vars | spec.vars if default_vars else spec.vars
        cluster, split = (
            _resolve_label(spec.cluster, defaults.cluster),
            _resolve_label(spec.split, defaults.split),
        )
        if label_vars:
            labels = {"cluster": cluster, "split": split}
            variables = variables | {
                name: labels[name] for name in label_vars if labels[name] and name not in variables
            }
        if not split or not is_holdout(split):
            _reject_holdout_in_vars(variables, location)
        splits.append(split)
        case_inputs, user_messages, tool_results = variables, [], _NO_TOOL_RESULTS
        if spec.turns:
            try:
                user_messages = render_turns(spec, variables)
            except ValueError as error:
                raise location.get_child("turns").make_error(str(error)) from None
            case_inputs = case_inputs | {"(turns)": user_messages}
        if spec.tool_results:
            case_inputs = case_inputs | {
                "(tool results)": (tool_results := convert_scalars_to_text(spec.tool_results))
            }
        input_digest = compute_inputs_digest(case_inputs)
        case_id = _assign_case_id(
            spec,
            variables or {"first": user_messages[0] if user_messages else "case"},
            input_digest,
            cases,
            duplicate_counts,
            location,
        )
        has_typed_vars = not (
            isinstance(location.source, Path) and location.source.suffix.lower() in _TABLE_SUFFIXES
        )
        try:
            assertions, identities = builder.build(
                _list_check_entries(spec, location) + default_entries, variables, has_typed_vars
            )
            turns = []
            for turn_index, turn in enumerate(spec.turns):
                checks, turn_identities = builder.build(
                    _list_check_entries(turn, location.get_child("turns", turn_index)),
                    variables,
                    has_typed_vars,
                )
                turns.append(ConversationTurn(user_messages[turn_index], checks))
                identities += [f"{turn_index}:{identity}" for identity in turn_identities]
        except InputError as error:
            raise InputError(f"{error} (Case {case_id!r}, {location}.)") from None
        threshold = defaults.threshold if spec.threshold is None else spec.threshold
        fingerprint, template_fingerprint, var_digests = fingerprinter.compute_fingerprints(
            CaseContent(
                variables, case_inputs, input_digest, tool_results, assertions, turns, identities, threshold
            ),
            case_id,
            location,
        )
        cases[case_id] = Case(
            id=case_id,
            vars=variables,
            tags=tuple(dict.fromkeys(_parse_tags(spec.tags) + default_tags)) if spec.tags else default_tags,
            assertions=assertions,
            threshold=threshold,
            inputs_digest=input_digest,
            fingerprint=fingerprint,
            template_fingerprint=template_fingerprint,
            var_digests=var_digests,
            check_identities=identities,
            allow_truncation=bool(
                defaults.allow_truncation if spec.allow_truncation is None else spec.allow_truncation
            ),
            location=location,
            turns=tuple(turns),
            tool_results=tool_results,
            expect_failure=spec.expect_failure,
            must_pass=_parse_must_pass(spec.must_pass or defaults.must_pass, location),
            cluster=cluster or None,
        )
    return assign_splits(list(cases.values()), splits, suite.splits, "split" in used_vars)


def render_turns(spec: CaseSpec, variables: Mapping[str, Any]) -> list[str]:
    return [turn.user if spec.literal else render_template(turn.user, variables) for turn in spec.turns]


def _parse_must_pass(text: str | None, location: SourceLocation) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:/|of)\s*(\d{1,5})\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise location.get_child("must_pass").make_error(
            f"'must_pass' is k of n trials, as in '3 of 5', not {text!r}."
        )
    return int(match[1]), int(match[2])


def _resolve_label(case_label: str | None, default: str | None) -> str:
    return (case_label or "").strip() or (default or "").strip()


def _reject_holdout_in_vars(variables: dict[str, Any], location: SourceLocation) -> None:
    for name, value in variables.items():
        if name == "metadata" and isinstance(value, dict):
            _reject_holdout_in_vars(value, location)
        elif normalize_var_name(str(name)) == "split" and is_holdout(value):
            raise location.make_error(
                f"'{name}: {value}' is among the vars, so it does not assign a split. "
                "Put 'split' beside 'id'."
            )


def _list_check_entries(spec: CaseDefaults | TurnSpec, location: SourceLocation) -> list[CheckEntry]:
    return [(entry, location.get_child("assert", index)) for index, entry in enumerate(spec.checks)]


def _parse_tags(tags: list[str] | str) -> tuple[str, ...]:
    if isinstance(tags, str):
        tags = [tag.strip(" \"'") for tag in re.split(r"[,;|]", tags.strip("[] "))]
    return tuple(filter(None, tags))


def _assign_case_id(
    spec: CaseSpec,
    variables: dict[str, Any],
    input_digest: str,
    cases_by_id: dict[str, Case],
    duplicate_counts: dict[str, int],
    location: SourceLocation,
) -> str:
    """Return the explicit id of `spec`, or generate a unique id from its content."""
    if explicit_id := (spec.id or "").strip():
        if explicit_id in cases_by_id:
            raise location.get_child("id").make_error(
                f"the id {explicit_id!r} is already used at {cases_by_id[explicit_id].location}."
            )
        return explicit_id
    # The id depends on the content, not the index, so adding a case does not rename the others.
    words = _WORD.findall(
        (spec.description or format_as_text(next(iter(variables.values()), "case")))[:60].lower()
    )
    stem = name = "-".join([*words[:5], input_digest[:6]])
    while name in cases_by_id:
        duplicate_counts[stem] = duplicate_counts.get(stem, 1) + 1
        name = f"{stem}-{duplicate_counts[stem]}"
    return name
