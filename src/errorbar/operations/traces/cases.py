"""Append chosen production traces to a file of cases."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from errorbar.errors import InputError
from errorbar.operations.sources import StrPath
from errorbar.operations.traces.grading import get_traces_suite_name
from errorbar.operations.traces.periods import assign_clusters, read_period
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.exchange import Message
from errorbar.records.run import TRACES_TOOL, CaseDetail, RunHeader, TrialDetail
from errorbar.records.settings import RunOptions
from errorbar.store import LATEST, StateDirectory, is_run_file, lock_parent_directory, read_details
from errorbar.store.atomic_write import check_writable, write_atomically
from errorbar.suite import find_suite
from errorbar.suite.cases import read_tests
from errorbar.suite.secrets import REDACTED
from errorbar.suite.spec import CaseSpec
from errorbar.suite.text_secrets import collect_text_secrets
from errorbar.suite.trace_suite import TraceSuite

DEFAULT_CASES_FILE = "trace-cases.jsonl"

_MIN_ID_PREFIX_DIGITS = 4


class AddedCases(Struct, frozen=True, kw_only=True):
    """The result of turning traces into cases."""

    path: Path
    ids: list[str]
    """The ids of the new cases."""
    duplicate_count: int
    unusable_count: int
    """The number of traces with no user message, or with one that does not fit the suite's prompt."""
    redacted_count: int
    """The number of new cases from which a secret was removed."""
    reference: str | None
    """The entry to add to the suite's `tests`, or `None` if the suite already loads the file."""
    load_error: str | None
    """Why the suite cannot load the new cases until they are edited, as when they lack an expected value."""


class _Candidate(Struct, frozen=True):
    id: str
    messages: tuple[Message, ...]
    cluster: str | None
    failed: bool


def add_trace_cases(
    sources: Sequence[StrPath] = (),
    suite: StrPath | None = None,
    *,
    ids: Sequence[str] = (),
    include_passed: bool = False,
    out: StrPath | None = None,
    input_var: str | None = None,
    document: dict[str, Any] | None = None,
) -> AddedCases:
    """Append a case to `out` for each chosen trace whose input the suite and the file do not have yet.

    `sources` are trace files or one graded run. By default, a run's failures and a file's traces are chosen.
    """
    suite_path = find_suite(suite)
    path = Path(os.path.normpath(Path(out).absolute() if out else suite_path.with_name(DEFAULT_CASES_FILE)))
    if path.suffix != ".jsonl":
        raise InputError(f"--out: the cases are JSON Lines, so {format_path(path)} must end in .jsonl.")
    check_writable(path, atomic=True)
    trace_suite = TraceSuite(suite_path, RunOptions(), input_var, document, path)
    if trace_suite.needs_input_var and not trace_suite.input_vars:
        raise trace_suite.location.make_error(
            "cannot tell which var holds the user's message. Name it with --input-var."
        )
    candidates, is_graded = _read_candidates(sources or [LATEST], trace_suite)
    if ids:
        candidates = _select_by_id(candidates, ids)
    elif is_graded and not include_passed:
        candidates = [candidate for candidate in candidates if candidate.failed]
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_parent_directory(path.resolve()):
        return _append_cases(candidates, trace_suite, path)


def _read_candidates(sources: Sequence[StrPath], suite: TraceSuite) -> tuple[list[_Candidate], bool]:
    """Return the traces of `sources`, and whether they are graded."""
    source = os.fspath(sources[0])
    is_run_id = source.replace("-", "").isalnum() and not os.path.lexists(source)
    if len(sources) > 1 or not (is_run_id or is_run_file(Path(source))):
        traces = read_period(sources).traces
        clusters = assign_clusters(traces)
        pairs = zip(traces, clusters, strict=True)
        return [
            _Candidate(trace.id, trace.messages, cluster, trace.failed) for trace, cluster in pairs
        ], False
    state_directory, name = StateDirectory(suite.path.parent), get_traces_suite_name(suite.name)
    if source == LATEST and not any(state_directory.iter_runs(name)):
        raise InputError(
            "no traces have been graded. Run 'errorbar traces grade FILE', or name a trace file."
        )
    candidates: dict[str, _Candidate] = {}
    for line in read_details(state_directory.find_run(source, name)):
        if isinstance(line, RunHeader) and line.tool != TRACES_TOOL:
            raise InputError(f"{source} is not a run of 'errorbar traces grade'.")
        if isinstance(line, CaseDetail):
            candidates[line.id] = _Candidate(line.id, (), line.cluster, False)
        elif isinstance(line, TrialDetail):
            candidates[line.case] = replace(
                candidates[line.case], messages=line.messages, failed=line.outcome == "fail"
            )
    return list(candidates.values()), True


def _select_by_id(candidates: Sequence[_Candidate], ids: Sequence[str]) -> list[_Candidate]:
    selected = {}
    for trace_id in ids:
        prefix = trace_id.strip().lower().removeprefix("0x")
        matches = [candidate for candidate in candidates if candidate.id.startswith(prefix)]
        if len(matches) != 1 or len(prefix) < _MIN_ID_PREFIX_DIGITS:
            cause = (
                "is too short to identify one trace" if matches else "is not the id of any of these traces"
            )
            raise InputError(f"--id: {trace_id!r} {cause}.")
        selected[matches[0].id] = matches[0]
    return list(selected.values())


def _iter_file_specs(path: Path, suite: TraceSuite) -> Iterator[CaseSpec]:
    for spec, location in read_tests(
        [str(path)], suite.path.parent, SourceLocation("--out"), suite.input_vars
    ):
        if not spec.turns and not suite.loads_new_cases and not spec.vars.keys() & suite.input_vars:
            raise location.make_error("the line is not a case of this suite. Name another file with --out.")
        yield spec


def _append_cases(candidates: Sequence[_Candidate], suite: TraceSuite, path: Path) -> AddedCases:
    content = path.read_bytes() if path.exists() else b""
    if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        raise InputError(
            f"{format_path(path)} is a JSON array, not JSON Lines. Name another file with --out."
        )
    existing_specs = [*suite.case_specs, *(_iter_file_specs(path, suite) if content.strip() else ())]
    input_keys, case_ids = (
        set(map(suite.compute_input_key, existing_specs)),
        {spec.id for spec in existing_specs},
    )
    rows, counts = [], Counter[str]()
    for candidate in candidates:
        has_input = any(message.role == "user" and message.content.strip() for message in candidate.messages)
        if not has_input or not (
            inputs := suite.convert_conversation(_redact_messages(candidate.messages, suite))
        ):
            counts["unusable"] += 1
            continue
        input_key = suite.compute_input_key(msgspec.convert(inputs | {"literal": True}, CaseSpec))
        # A case with the trace's id was made from it, and may have been edited since.
        case_id = f"trace-{candidate.id}"
        if input_key in input_keys or case_id in case_ids:
            counts["duplicate"] += 1
            continue
        input_keys.add(input_key)
        counts["redacted"] += any(REDACTED in text for text in input_key)
        cluster = {"cluster": candidate.cluster} if candidate.cluster else {}
        rows.append({"id": case_id, **inputs, "literal": True, "tags": ["production"], **cluster})
    load_error = suite.find_load_error(rows, SourceLocation(format_path(path))) if rows else None
    if load_error and suite.loads_new_cases:
        raise InputError(
            f"the suite loads {format_path(path)}, and could not load the new cases: {load_error} "
            "Write them to another file with --out, and complete them there."
        )
    if rows:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        write_atomically(path.resolve(), content + separator + msgspec.json.Encoder().encode_lines(rows))
    return AddedCases(
        path=path,
        ids=[row["id"] for row in rows],
        duplicate_count=counts["duplicate"],
        unusable_count=counts["unusable"],
        redacted_count=counts["redacted"],
        reference=None if suite.loads_new_cases else f"file://{os.path.relpath(path, suite.path.parent)}",
        load_error=load_error,
    )


def _redact_messages(messages: Sequence[Message], suite: TraceSuite) -> list[Message]:
    texts = [suite.secrets.redact_text(message.content) for message in messages]
    if secrets := collect_text_secrets(texts):
        texts = list(map(secrets.redact_text, texts))
    return [Message(message.role, text) for message, text in zip(messages, texts, strict=True)]
