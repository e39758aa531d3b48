"""Read outputs from a data file, to grade them without calling the system."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

from msgspec import Meta, Struct

from errorbar.parsing.conversion import convert_value
from errorbar.parsing.data_files import LocatedRows, extract_rows, is_document, read_document, read_rows
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.yaml_files import convert_scalars_to_values
from errorbar.providers.response_parsing import parse_response_fields
from errorbar.providers.truncation import find_truncation
from errorbar.records.exchange import Response
from errorbar.suite.model import SavedAnswer, SavedAnswers
from errorbar.templates import format_as_text

_OUTPUT_NAMES = ("output", "actual_output")
_COLUMNS = ("id", "variant", "trial", *_OUTPUT_NAMES)


class _AnswerKey(Struct):
    """The columns that identify a saved answer."""

    id: str
    variant: str | None = None
    trial: Annotated[int, Meta(ge=0)] | None = None


def read_outputs(path: Path) -> SavedAnswers:
    """Read rows with `id` and `output`, and optionally `variant`, `trial`, `tool_calls` and `retrieved`."""
    answers_by_variant: dict[str, dict[str, dict[int, SavedAnswer]]] = {}
    for location, row in _read_output_rows(path):
        name = next((name for name in _OUTPUT_NAMES if name in row), None)
        if name is None:
            raise location.make_error(f"a saved answer needs 'id' and 'output'. Found: {', '.join(row)}.")
        key = convert_value(
            {key: row[key] for key in _AnswerKey.__struct_fields__ if row.get(key, "") != ""},
            _AnswerKey,
            location,
        )
        variant = normalize("NFC", (key.variant or "").strip())
        if variant not in answers_by_variant:
            _reject_ambiguous_variant(variant, answers_by_variant, location)
        trials = answers_by_variant.setdefault(variant, {}).setdefault(key.id.strip(), {})
        trial = len(trials) if key.trial is None else key.trial
        if trial in trials:
            raise location.make_error(f"the case {key.id!r} has two answers for trial {trial}.")
        if key.trial is None and trials:
            # A duplicated answer would count as two independent trials.
            raise location.make_error(
                f"the case {key.id!r} has a second answer. Add a 'trial' or 'variant' column."
            )
        trials[trial] = _parse_saved_answer(row[name], row, location)
    if not answers_by_variant:
        raise SourceLocation(path, 1).make_error("the file contains no answers.")
    return {
        variant or path.stem: {
            case: [trials[index] for index in sorted(trials)] for case, trials in cases.items()
        }
        for variant, cases in answers_by_variant.items()
    }


def reject_misspelled_ids(
    saved_answers: SavedAnswers, ids: Collection[str], location: SourceLocation
) -> None:
    """Raise `InputError` for an answer's id that matches one of `ids` only after normalization.

    Answers with unknown ids are ignored, so such an answer would be silently dropped.
    """
    if unknown_ids := {case for cases in saved_answers.values() for case in cases}.difference(ids):
        ids_by_normalized_name = {_normalize_name(case_id): case_id for case_id in ids}
        for unknown_id in sorted(unknown_ids):
            if expected_id := ids_by_normalized_name.get(_normalize_name(unknown_id)):
                raise location.make_error(
                    f"the id {unknown_id!a} is spelled {expected_id!a} in the suite. Use the same spelling."
                )


def _reject_ambiguous_variant(variant: str, known: Collection[str], location: SourceLocation) -> None:
    for known_variant in known:
        if not variant or not known_variant:
            raise location.make_error(
                f"some answers have the variant {variant or known_variant!r} and some have none."
            )
        if _normalize_name(known_variant) == _normalize_name(variant):
            raise location.make_error(
                f"the variants {known_variant!r} and {variant!r} differ only in spelling. "
                "Use identical or clearly distinct names."
            )


def _normalize_name(name: str) -> str:
    return normalize("NFKC", name).casefold().removesuffix(".")


def _read_output_rows(path: Path) -> LocatedRows:
    if not is_document(path):
        return read_rows(path, _COLUMNS)
    document, location = read_document(path), SourceLocation(path)
    if isinstance(document, dict) and isinstance(document.get("outputs"), dict | list):
        document, location = document["outputs"], location.get_child("outputs")
    if isinstance(document, dict) and not any(isinstance(value, list) for value in document.values()):
        return (
            (location.get_child(case), {"id": case, "output": output}) for case, output in document.items()
        )
    return extract_rows(document, location, _COLUMNS)


def _parse_saved_answer(output: Any, row: dict[str, Any], location: SourceLocation) -> SavedAnswer:
    if output is None:
        return SavedAnswer(response=None, reason="the saved output is null")
    text = str(output) if isinstance(output, str) else format_as_text(convert_scalars_to_values(output))
    list_fields = {
        key: convert_scalars_to_values(row[key])
        for key in ("tool_calls", "retrieved")
        if isinstance(row.get(key), list)
    }
    fields = list_fields | find_truncation(row, {"stop_reason": row.get("stop")})
    try:
        return SavedAnswer(
            response=parse_response_fields({"output": text} | fields) if fields else Response(text)
        )
    except ValueError as error:
        raise location.make_error(f"{error}.") from None
