"""Read production traces, and divide them into the periods to compare and into clusters."""

import glob
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.formatting import format_count
from errorbar.errors import InputError
from errorbar.importers.traces import ProductionTrace, read_traces
from errorbar.importers.traces.assembly import CLUSTER_ATTRIBUTES
from errorbar.operations.sources import StrPath
from errorbar.parsing.location import format_path
from errorbar.records.digest import compute_digest

_CAPTURE_HINT = (
    "Turn on content capture in the instrumentation (OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT), "
    "and pass the exported logs too if it writes messages there."
)


class Period(Struct, frozen=True):
    traces: list[ProductionTrace]
    files: tuple[str, ...]
    notes: tuple[str, ...] = ()
    exclusions: tuple[str, ...] = ()


def expand_paths(sources: Sequence[StrPath]) -> list[Path]:
    """Return the distinct files that `sources` name. A source is a file, a directory or a glob."""
    paths: list[Path] = []
    for source in (os.fspath(item) for item in sources):
        if Path(source).is_dir():
            files = (path for path in Path(source).iterdir() if path.is_file())
            matches = [path for path in files if {".json", ".jsonl", ".ndjson", ".gz"} & {*path.suffixes}]
            if not matches:
                raise InputError(f"{source}: the directory has no .json, .jsonl or .gz file.")
            paths += sorted(matches)
        else:
            names = [] if os.path.lexists(source) else sorted(glob.glob(source))  # noqa: PTH207 (it may be absolute)
            paths += map(Path, names or [source])
    return list(dict.fromkeys(path.absolute() for path in paths))


def read_period(sources: Sequence[StrPath], cluster: str | None = None) -> Period:
    paths = expand_paths(sources)
    export = read_traces(paths, [cluster] if cluster else CLUSTER_ATTRIBUTES)
    files = tuple(map(format_path, paths))
    if not export.traces:
        raise InputError(
            f"{', '.join(files)}: no span has GenAI or OpenInference attributes of a model call."
        )
    if not any(trace.response or trace.messages for trace in export.traces):
        raise InputError(f"{', '.join(files)}: the spans have no messages. {_CAPTURE_HINT}")
    if cluster and not any(trace.cluster_keys for trace in export.traces):
        raise InputError(f"--cluster: no span in {', '.join(files)} has the attribute {cluster!r}.")
    ignored = f"Ignored {format_count(export.ignored_count, 'trace')} with no model call"
    if error_count := export.ignored_error_count:
        return Period(export.traces, files, exclusions=(f"{ignored}, {error_count:,} with an error.",))
    return Period(export.traces, files, notes=(f"{ignored}.",) if export.ignored_count else ())


def split_period(period: Period, split_at: datetime | str) -> tuple[Period, Period]:
    """Return the traces that start before `split_at`, and the others. A time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(split_at) if isinstance(split_at, str) else split_at
    except ValueError:
        raise InputError(
            f"--split-at: {split_at!r} is not an ISO 8601 time, such as 2026-03-01 or 2026-03-01T14:00+01:00."
        ) from None
    timestamp = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    count = sum(trace.started_at < timestamp for trace in period.traces)
    if count in (0, len(period.traces)):
        raise InputError(
            f"--split-at: no trace starts {'after' if count else 'before'} {moment.isoformat()}. "
            f"They run {describe_time_range(period)}."
        )
    return Period(period.traces[:count], period.files), replace(period, traces=period.traces[count:])


def remove_shared_traces(base: Period, head: Period) -> tuple[Period, Period]:
    """Remove the traces that both periods have, since each copy may be incomplete."""
    shared_ids = {trace.id for trace in base.traces} & {trace.id for trace in head.traces}
    if not shared_ids:
        return base, head
    base_traces, head_traces = (
        [trace for trace in period.traces if trace.id not in shared_ids] for period in (base, head)
    )
    if not base_traces or not head_traces:
        raise InputError("--against: one period contains every trace of the other. Use --split-at instead.")
    note = f"Left out {format_count(len(shared_ids), 'trace')} found in both periods."
    return replace(base, traces=base_traces), replace(
        head, traces=head_traces, exclusions=(*head.exclusions, note)
    )


def describe_time_range(period: Period) -> str:
    first, last = (datetime.fromtimestamp(period.traces[index].started_at, UTC) for index in (0, -1))
    return f"from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"


def assign_clusters(traces: Sequence[ProductionTrace]) -> list[str | None]:
    """Return each trace's cluster. Traces that are linked by any conversation or user share one.

    The label is a digest, because a user's id may be personal data.
    """
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for trace in traces:
        roots = set(map(find_root, trace.cluster_keys))
        parents.update(dict.fromkeys(roots, min(roots, default="")))
    return [
        compute_digest(find_root(min(trace.cluster_keys)).encode()) if trace.cluster_keys else None
        for trace in traces
    ]
