"""Read lm-evaluation-harness's `--log_samples` files and their results file."""

import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from errorbar.importers.base import Reader, ReadOptions, ResultSource, convert_value
from errorbar.importers.run_builder import RunBuilder, drop_empty_settings, redact_settings
from errorbar.importers.scores import build_result, compute_optional_digest
from errorbar.parsing.location import SourceLocation
from errorbar.records.run import Run

_FILE_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT[\d.:-]+)")


class LmEvalRunFiles(Struct):
    """The results file and the samples files of one lm-eval run."""

    results: ResultSource | None
    samples: dict[str, ResultSource]
    """The samples file by task name. The name is empty if it is unknown."""


class _LmEvalNamingConfig(Struct):
    configs: dict[str, Any]
    config: dict[str, Any] = {}


def is_samples(source: ResultSource) -> bool:
    return source.has_record_keys("doc_id", "filtered_resps")


def is_results(source: ResultSource) -> bool:
    return source.has_keys("results", "configs", "n-shot")


def find_runs(source: ResultSource) -> list[LmEvalRunFiles]:
    """Return the runs that have samples in the directory `source`, or the run that the file belongs to."""
    if source.kind == "folder":
        paths = sorted(source.path.glob("samples_*.jsonl")) or sorted(source.path.glob("*/samples_*.jsonl"))
        return _group_timestamped_runs(paths) or _find_legacy_runs(source.get_results_file())
    if not is_samples(source):
        time = source.path.stem.rpartition("_")[2]
        paths = sorted(source.path.parent.glob("samples_*.jsonl"))
        return _group_timestamped_runs(
            [path for path in paths if _parse_file_name(path)[1] == time]
        ) or _find_legacy_runs(source)
    for run in _find_legacy_runs(ResultSource(source.path.parent).get_results_file()):
        for task, file in run.samples.items():
            if file.path == source.path:
                return [LmEvalRunFiles(run.results, {task: source})]
    return _group_timestamped_runs([source.path])


def _parse_file_name(path: Path) -> tuple[str, str]:
    match = _FILE_NAME.fullmatch(path.stem)
    return (match[1], match[2]) if match else ("", path.stem)


def _group_timestamped_runs(paths: list[Path]) -> list[LmEvalRunFiles]:
    runs: dict[tuple[Path, str], LmEvalRunFiles] = {}
    for path in paths:
        task, time = _parse_file_name(path)
        if (path.parent, time) not in runs:
            # With `--output_path NAME.json`, NAME replaces "results".
            candidates = sorted(path.parent.glob(f"*_{time}.json")) if task else []
            results = next((ResultSource(candidate) for candidate in candidates if candidate != path), None)
            runs[path.parent, time] = LmEvalRunFiles(results, {})
        runs[path.parent, time].samples[task] = ResultSource(path)
    return list(runs.values())


def _find_legacy_runs(results: ResultSource) -> list[LmEvalRunFiles]:
    """Find the run of an lm-eval 0.4.2 or earlier `results` file.

    Those versions name a samples file after the model arguments and the task, with no timestamp.
    """
    if not is_results(results):
        return []
    naming = results.convert_document(_LmEvalNamingConfig)
    model = re.sub("[/=]", "__", str(naming.config.get("model_args") or ""))
    sibling_files = {path.name: path for path in results.path.parent.glob("*.jsonl")}
    samples = {
        task: ResultSource(path)
        for task in naming.configs
        if (path := sibling_files.get(f"{model}_{task}.jsonl"))
    }
    return [LmEvalRunFiles(results, samples)] if samples else []


_HARNESS_KEYS = {"num_concurrent": "concurrency", "timeout": "timeout_s", "max_retries": "retries"}


class _LmEvalSample(Struct):
    doc_id: int
    doc: dict[str, Any] = {}
    target: Any = None
    resps: Any = None
    filter: str | None = None
    metrics: list[str] | None = None


class _LmEvalTaskConfig(Struct):
    filter_list: list[dict[str, Any]] | None = None
    metric_list: list[dict[str, Any]] | None = None
    generation_kwargs: dict[str, Any] | None = None
    doc_to_text: Any = None
    num_fewshot: int | None = None


class _LmEvalResults(Struct):
    results: dict[str, dict[str, Any]] = {}
    group_subtasks: dict[str, list[str]] = {}
    configs: dict[str, _LmEvalTaskConfig] = {}
    config: dict[str, Any] = {}
    sizes: dict[str, dict[str, int]] = field(name="n-samples", default_factory=dict)
    higher_is_better: dict[str, dict[str, bool | None]] = {}
    model_name: str | None = None
    system_instruction: str | None = None
    lm_eval_version: str | None = None
    date: float | None = None

    def is_lower_better(self, task: str, metric: str) -> bool:
        """Return whether lower is better for `metric`. Up to 0.4.2, only the task config records it."""
        listed = self.configs.get(task, _LmEvalTaskConfig()).metric_list or []
        declared = (entry.get("higher_is_better") for entry in listed if entry.get("metric") == metric)
        return self.higher_is_better.get(task, {}).get(metric, next(declared, None)) is False


class _LmEvalDocument(Struct):
    location: SourceLocation
    fingerprint: str | None
    fields: dict[str, Any]
    output_digest: str | None
    values: dict[str, Any]
    """The scores keyed by `metric,filter`, as in the results file."""


class _LmEvalRun(Struct):
    """One model's results, and its documents by task."""

    name: str
    results: _LmEvalResults
    tasks: dict[str, dict[int, _LmEvalDocument]]


class LmEvalReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        if source.kind == "folder" and find_runs(source):
            return True
        return is_samples(source) or is_results(source.get_results_file())

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "lm-eval", options)
        runs = find_runs(source)
        if not runs:
            raise source.location.make_error(
                "the file has only totals. Run lm-eval with --log_samples to keep each result."
            )
        evaluations = [_load_evaluation(run, options) for run in runs]
        for name, count in Counter(evaluation.name for evaluation in evaluations).items():
            if count > 1:
                raise source.location.make_error(
                    f"the directory contains {count} runs of {name}. Pass one results_*.json file."
                )
        metric = _select_metric(evaluations, options.metric, builder)
        for evaluation in evaluations:
            _add_trials(evaluation, metric, options, builder)
            _record_missing_samples(evaluation, not is_samples(source), builder)
            _record_reported_metric(evaluation, metric, builder)
        first = evaluations[0]
        date = first.results.date
        return builder.build_run(
            _find_suite_name(first),
            datetime.fromtimestamp(date, UTC).isoformat(timespec="seconds") if date else None,
            version=first.results.lm_eval_version,
            files=[file.path for run in runs for file in run.samples.values()],
        )


def _load_evaluation(run: LmEvalRunFiles, options: ReadOptions) -> _LmEvalRun:
    results = run.results.convert_document(_LmEvalResults) if run.results else _LmEvalResults()
    tasks = {
        task: _read_documents(
            file, results.configs.get(task, _LmEvalTaskConfig()), keep_fields=bool(options.cluster)
        )
        for task, file in run.samples.items()
    }
    first = next(iter(run.samples.values())).path
    fallback = first.absolute().parent.name if any(tasks) else first.stem
    return _LmEvalRun(results.model_name or fallback, results, tasks)


def _read_documents(
    file: ResultSource, task: _LmEvalTaskConfig, *, keep_fields: bool
) -> dict[int, _LmEvalDocument]:
    documents: dict[int, _LmEvalDocument] = {}
    seen: Counter[int] = Counter()
    filters = [entry.get("name") for entry in task.filter_list or [{"name": "none"}]]
    for location, record in file.iterate_records():
        line = convert_value(record, _LmEvalSample, location)
        # Older files name no filter, and list the documents once for each, in order.
        occurrence = seen[line.doc_id]
        seen[line.doc_id] += 1
        name = line.filter or (
            filters[occurrence] if occurrence < len(filters) else f"filter-{occurrence + 1}"
        )
        if line.doc_id not in documents:
            fingerprint = compute_optional_digest([line.doc, str(line.target)])
            fields = line.doc if keep_fields else {}
            documents[line.doc_id] = _LmEvalDocument(
                location, fingerprint, fields, compute_optional_digest(line.resps), {}
            )
        values = documents[line.doc_id].values
        for metric in line.metrics or [key for key in record if key not in _LmEvalSample.__struct_fields__]:
            # Corpus metrics such as BLEU log texts or pairs, which are not per-document scores.
            # Nor is the log-likelihood that is logged as "perplexity".
            if metric != "perplexity" and isinstance(record.get(metric), int | float | None):
                if f"{metric},{name}" in values:
                    raise location.make_error(
                        f"document {line.doc_id} is given twice for the filter {name!r}."
                    )
                values[f"{metric},{name}"] = record.get(metric)
    return documents


def _list_metrics(documents: dict[int, _LmEvalDocument]) -> list[str]:
    return list(dict.fromkeys(name for document in documents.values() for name in document.values))


def _select_metric(evaluations: list[_LmEvalRun], requested: str | None, builder: RunBuilder) -> str:
    by_task = [
        _list_metrics(documents) for evaluation in evaluations for documents in evaluation.tasks.values()
    ]
    names = list(dict.fromkeys(name for metrics in by_task for name in metrics))
    shared = next((name for name in names if all(name in metrics for metrics in by_task)), None)
    return builder.select_metric(
        names, shared, next((name for name in names if requested in name.split(",")), None)
    )


def _add_trials(evaluation: _LmEvalRun, metric: str, options: ReadOptions, builder: RunBuilder) -> None:
    system = builder.get_or_add_system(evaluation.name, *_extract_settings(evaluation))
    for task, documents in evaluation.tasks.items():
        if metric not in _list_metrics(documents):
            builder.excluded_counts[f"documents of tasks that have no {metric!r}"] += len(documents)
            continue
        is_lower_better = evaluation.results.is_lower_better(task, metric.partition(",")[0])
        if is_lower_better and not (options.scale and options.scale[0] > options.scale[1]):
            raise builder.location.make_error(
                f"lower is better for {metric!r}. Give its worst score first, as in --scale 1-0."
            )
        tags = [task] if len(evaluation.tasks) > 1 else []
        for number, document in sorted(documents.items()):
            name = f"{task}/{number}" if task else str(number)
            case_index = builder.add_case_from_fields(
                name, document.fingerprint, {"task": task} | document.fields, tags
            )
            if metric in document.values:
                value = document.values[metric]
                score = (
                    None
                    if value is None
                    else builder.scale.convert_score(value, document.location, repr(metric))
                )
                builder.add_trial(system, case_index, build_result(score, digest=document.output_digest))
            else:
                builder.set_planned_trials(system, [case_index], 1)


def _extract_settings(evaluation: _LmEvalRun) -> tuple[dict[str, Any], dict[str, Any]]:
    results = evaluation.results
    model_args = results.config.get("model_args") or {}
    pairs = (part.partition("=") for part in str(model_args).split(","))
    arguments = (
        dict(model_args) if isinstance(model_args, dict) else {name: value for name, _, value in pairs}
    )
    harness = {name: str(arguments.pop(lm_eval_key, "")) for lm_eval_key, name in _HARNESS_KEYS.items()}
    for name in ("model", "pretrained"):
        arguments.pop(name, None)
    task = results.configs.get(next(iter(evaluation.tasks)), _LmEvalTaskConfig())
    config = drop_empty_settings(
        model=results.model_name,
        system_prompt=results.system_instruction,
        shots=task.num_fewshot,
        model_args=redact_settings(arguments),
    )
    numbers = {name: int(value) for name, value in harness.items() if value.isdecimal()}
    return redact_settings(task.generation_kwargs) | redact_settings(
        {"prompt": task.doc_to_text}
    ) | config, numbers | drop_empty_settings(batch_size=results.config.get("batch_size"))


def _record_missing_samples(evaluation: _LmEvalRun, every_task: bool, builder: RunBuilder) -> None:
    sizes = evaluation.results.sizes
    counts = [
        (len(evaluation.tasks.get(task, ())), size.get("effective", 0))
        for task, size in sizes.items()
        if every_task or task in evaluation.tasks
    ]
    if any(sample_count < document_count for sample_count, document_count in counts):
        sample_count, document_count = map(sum, zip(*counts, strict=True))
        builder.incomplete_reasons.append(
            f"lm-eval ran {document_count:,} documents for {evaluation.name}, "
            f"and the samples hold {sample_count:,}."
        )
    if not sizes:
        builder.notes.append(
            "No results file gives the number of documents, so missing samples would go unseen."
        )


def _find_suite_name(evaluation: _LmEvalRun) -> str | None:
    """Return the name of the only task, or of the smallest group that contains every task."""
    if len(evaluation.tasks) == 1:
        return next(iter(evaluation.tasks))
    groups = evaluation.results.group_subtasks
    descendants_by_group = {group: set(members) for group, members in groups.items()}
    for _ in groups:
        descendants_by_group = {
            group: descendants.union(*(groups.get(name, ()) for name in descendants))
            for group, descendants in descendants_by_group.items()
        }
    covering_groups = [
        group
        for group, descendants in descendants_by_group.items()
        if descendants.issuperset(evaluation.tasks)
    ]
    return min(covering_groups, key=lambda group: len(descendants_by_group[group]), default=None)


def _record_reported_metric(evaluation: _LmEvalRun, metric: str, builder: RunBuilder) -> None:
    value = evaluation.results.results.get(_find_suite_name(evaluation) or "", {}).get(metric)
    if isinstance(value, int | float):
        explanation = "lm-eval aggregates every document that it ran"
        builder.record_reported_metric(
            evaluation.name, metric, value, explanation + (", by task" if len(evaluation.tasks) > 1 else "")
        )
