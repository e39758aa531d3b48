"""Run the system that a baseline recorded, from the working tree or from the baseline's commit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from errorbar.errors import InputError
from errorbar.operations.base_system import BaseSystem, open_base_system
from errorbar.operations.preparation import RunContext
from errorbar.operations.recording_run import build_empty_snapshot
from errorbar.operations.system_fingerprint import (
    has_same_settings,
    list_suite_files,
    match_code,
    match_system,
)
from errorbar.records.snapshot import Snapshot, SourceRun
from errorbar.store.acceptances import get_acceptance_directory
from errorbar.store.baselines import get_additions_directory
from errorbar.store.git_metadata import read_commit_origin, run_git


@contextlib.contextmanager
def open_recorded_system(
    run_context: RunContext, baseline: Snapshot, source: SourceRun, file: Path
) -> Iterator[tuple[RunContext, BaseSystem | None]]:
    """Yield a context whose variants are the system of `source`, and the checkout that they run in, if any.

    `source` is a run of `baseline`, which is in `file`. Raise `InputError` if that system cannot be run.
    """
    suite, current = run_context.suite, build_empty_snapshot(run_context, ())
    if any("url" in side.config and "version" not in side.config for side in current.variants):
        raise InputError("it is a deployed service with no 'version', which may have changed.")
    if match_system(source, baseline, current, suite.path.parent) == "same":
        yield run_context, None
        return
    options = replace(run_context.options, scheduler=None)
    error = InputError(
        f"no commit in this clone has the system that was recorded at {source.origin.version}. "
        "Fetch the full history."
        if source.origin.commit
        else "it was not recorded in a git repository."
    )
    for commit in _list_candidate_commits(run_context, current, source, file):
        with contextlib.ExitStack() as stack:
            try:
                base = stack.enter_context(
                    open_base_system(
                        suite,
                        commit,
                        options,
                        document=run_context.document,
                        commit=commit,
                        excluded_paths=[get_acceptance_directory(suite.path)],
                    )
                )
            except InputError as start_error:
                error = InputError(str(start_error).rpartition("\n")[0] or str(start_error))
                continue
            by_name = {variant.name: variant for variant in base.variants}
            variants = tuple(
                replace(by_name[base_name], info=replace(by_name[base_name].info, name=name))
                for name, base_name in base.base_names.items()
            )
            base_context = replace(run_context, suite=replace(suite, variants=variants), options=options)
            if base.commit == commit and has_same_settings(
                source, build_empty_snapshot(base_context, ()), baseline
            ):
                yield base_context, base
                return
    raise error


def _list_candidate_commits(
    run_context: RunContext, current: Snapshot, source: SourceRun, file: Path
) -> list[str]:
    """Return the commits that have the code of `source`.

    If its own commit had uncommitted changes or was squashed, the one that added it to `file` may qualify.
    """
    suite, directory = run_context.suite, run_context.suite.path.parent
    paths = [str(path.absolute()) for path in (file, get_additions_directory(file))]
    log = run_git(directory, "log", "--format=%H", f"-S{source.run}", "--", *paths) or ""
    configs, suite_files = [variant.config for variant in current.variants], list_suite_files(suite)
    return [
        commit
        for commit in dict.fromkeys(filter(None, [source.origin.commit, *log.split()[-1:]]))
        if (origin := read_commit_origin(directory, commit, suite_files))
        and match_code(configs, source.origin, origin, directory) == "same"
    ]
