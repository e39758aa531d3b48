"""Runs that measure a judge, stored separately from the runs of the system under test."""

from pathlib import Path

from msgspec.structs import replace

from errorbar.engine import RunMonitor
from errorbar.operations.preparation import RunContext
from errorbar.operations.running import execute_run
from errorbar.records.run import Run, RunHeader
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.store import StateDirectory


class _JudgeRunDirectory(StateDirectory):
    """A state directory that stores runs in `judging/`, which `latest`, `--resume` and baselines skip."""

    def create(self) -> None:
        super().create()
        (self.root / "judging").mkdir(exist_ok=True)

    def get_run_path(self, run_id: str) -> Path:
        return self.root / "judging" / f"{run_id}.jsonl"


def execute_judge_run(run_context: RunContext, monitor: RunMonitor | None) -> Run:
    ungated_suite = replace(run_context.suite, gate=GateSettings())
    return execute_run(
        replace(
            run_context,
            suite=ungated_suite,
            state_directory=_JudgeRunDirectory(run_context.state_directory.root.parent),
        ),
        monitor or RunMonitor(),
    )[0]


def inherit_run_options(header: RunHeader, options: RunOptions) -> RunOptions:
    """Fill the case filters and judges that are unset in `options` from the stored run's `header`."""
    names = ("filters", "tags", "splits", "metrics", "grader", "embedder")
    return replace(
        options, **{name: getattr(options, name) or getattr(header.options, name) for name in names}
    )


def get_judge_name(header: RunHeader) -> str | None:
    config = header.shared_config.get("grader", {})
    return (
        str(name) if (name := config.get("model") or config.get("function") or config.get("type")) else None
    )


def list_answering_models(run: Run) -> tuple[str, ...]:
    """Return the requested and the reported names of the models that answered in `run`."""
    names = {str(info.config.get("model") or "") for info in run.header.variants}
    names |= {result.model or "" for variant in run.trials for result in run.count_results(variant)}
    return tuple(sorted(names - {""}))
