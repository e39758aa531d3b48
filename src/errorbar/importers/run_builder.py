"""Build a run from systems, cases and trials in any order, omitting secrets from their settings."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from errorbar.errors import format_suggestion
from errorbar.importers.base import ReadOptions
from errorbar.importers.scores import ScoreScale, choose_metric, compute_optional_digest
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.records.run import (
    RUN_FORMAT,
    CaseInfo,
    ImportMetadata,
    Run,
    RunHeader,
    SourceMetric,
    TrialResult,
    VariantInfo,
)
from errorbar.records.settings import MAX_REPEAT

MAX_TRIALS = 20_000_000
"""The limit for all systems together. A case that a system lacks counts as one trial."""

TrialLabel = int | str
"""A trial's identifier in the source."""


class SystemTrials:
    """One system's trials, by case index."""

    def __init__(self, info: VariantInfo) -> None:
        self.info = info
        self.trials: list[list[TrialResult | None]] = []
        self.planned_trials: dict[int, int] = {}
        self.slots: dict[TrialLabel, int] = {}
        self._out_of_order_trials: dict[int, dict[int, TrialResult | None]] = {}

    def assign_slot(self, label: TrialLabel) -> int:
        return self.slots.setdefault(label, len(self.slots))

    def get_trials(self, case_index: int) -> list[TrialResult | None]:
        while len(self.trials) <= case_index:
            self.trials.append([])
        return self.trials[case_index]

    def get_trials_by_slot(self, case_index: int) -> dict[int, TrialResult | None]:
        return self._out_of_order_trials.get(case_index) or dict(enumerate(self.get_trials(case_index)))

    def insert_trial(self, case_index: int, slot: int, result: TrialResult) -> bool:
        """Store `result` in `slot` of the case. Return `False` if that slot is already occupied."""
        trials = self.trials[case_index] if case_index < len(self.trials) else self.get_trials(case_index)
        if slot == len(trials) and case_index not in self._out_of_order_trials:
            trials.append(result)
            return True
        if case_index not in self._out_of_order_trials:
            self._out_of_order_trials[case_index] = dict(enumerate(trials))
        out_of_order = self._out_of_order_trials[case_index]
        if slot in out_of_order:
            return False
        out_of_order[slot] = result
        return True

    def sort_trials(self) -> bool:
        """Sort each case's trials by label.

        Return `False` if the same trial index refers to different labels in different cases.
        """
        labels = sorted(self.slots, key=lambda label: (len(label) if isinstance(label, str) else 0, label))
        order = [self.slots[label] for label in labels]
        rank = {slot: index for index, slot in enumerate(order)}
        aligned = True
        for case_index in (
            self._out_of_order_trials.copy() if order == sorted(order) else range(len(self.trials))
        ):
            trials_by_slot = self._out_of_order_trials.pop(case_index, None) or dict(
                enumerate(self.trials[case_index])
            )
            slots = sorted(trials_by_slot, key=rank.__getitem__)
            aligned = aligned and slots == order[: len(slots)]
            self.trials[case_index] = [trials_by_slot[slot] for slot in slots]
        self.slots.clear()
        return aligned


class RunBuilder:
    """Accumulates the systems, cases and trials of a source, and builds a `Run` from them."""

    def __init__(self, path: Path | None, tool: str, options: ReadOptions) -> None:
        self.path = path
        self.location = SourceLocation(format_path(path) if path else "the data frame")
        self.name = (path.absolute().name if path.is_dir() else path.stem) if path else "frame"
        self.scale = ScoreScale(options.scale)
        self.cluster = options.cluster
        self.systems: dict[str, SystemTrials] = {}
        self.cases: list[CaseInfo] = []
        self.reported_metrics: dict[str, SourceMetric] = {}
        self.notes: list[str] = []
        self.incomplete_reasons: list[str] = []
        """The reasons that the source is known to be incomplete."""
        self.excluded_counts: Counter[str] = Counter()
        """The number of results that were not imported, by reason."""
        self.unordered = False
        self._tool = tool
        self._requested_metric = options.metric
        self._metric: str | None = None
        self._metrics: tuple[str, ...] = ()
        self._case_indexes: dict[str, int] = {}
        self._fields: set[str] = set()

    def select_metric(
        self, metrics: Iterable[str], primary: str | None = None, requested: str | None = None
    ) -> str:
        """Select the metric to import. `requested` is the reader's full name for the user's `--metric`."""
        self._metrics = tuple(dict.fromkeys(metrics))
        self._metric = choose_metric(
            self._metrics, requested or self._requested_metric, primary, self.location
        )
        return self._metric

    def get_or_add_system(
        self, name: str, config: dict[str, Any] | None = None, harness: dict[str, Any] | None = None
    ) -> SystemTrials:
        if name not in self.systems:
            self.systems[name] = SystemTrials(
                VariantInfo(name=name, config=config or {}, harness=harness or {})
            )
            self.check_trial_limit(len(self.systems) * len(self.cases))
        return self.systems[name]

    def add_case(self, case: CaseInfo, location: SourceLocation) -> int:
        """Add `case` and return its index.

        If its id is known, merge the two and reject conflicting fields.
        """
        case_index = self._case_indexes.setdefault(case.id, len(self.cases))
        if case_index == len(self.cases):
            self.cases.append(case)
        elif (known := self.cases[case_index]) != case:
            merged: dict[str, Any] = {"tags": tuple(dict.fromkeys(known.tags + case.tags))}
            for field, noun in (("fingerprint", "contents"), ("cluster", "clusters"), ("split", "splits")):
                old, new = getattr(known, field), getattr(case, field)
                if old and new and old != new:
                    raise location.make_error(
                        f"case {case.id!r} has two different {noun}, {old!r} and {new!r}."
                    )
                merged[field] = old or new
            self.cases[case_index] = structs.replace(known, **merged)
        return case_index

    def add_case_from_fields(
        self, name: str, fingerprint: str | None, fields: Mapping[str, Any] | None, tags: Iterable[str] = ()
    ) -> int:
        """Add a case and return its index. If clustering is enabled, read its cluster from `fields`."""
        value: Any = None
        if self.cluster and fields:
            self._fields.update(fields)
            value = fields.get(self.cluster)
            if value is None:
                value = fields
                for key in self.cluster.removeprefix("metadata.").split("."):
                    value = value.get(key) if isinstance(value, Mapping) else None
        cluster = None if value in (None, "") else str(value)
        return self.add_case(
            CaseInfo(id=name, fingerprint=fingerprint, tags=tuple(tags), cluster=cluster), self.location
        )

    def add_trial(
        self, system: SystemTrials, case_index: int, result: TrialResult, label: TrialLabel | None = None
    ) -> None:
        """Add `result` as the trial `label` of the case. If `label` is `None`, append it."""
        if label is None:
            system.get_trials(case_index).append(result)
        elif not system.insert_trial(case_index, system.assign_slot(label), result):
            raise self.location.make_error(
                f"trial {label} of case {self.cases[case_index].id!r} is given twice."
            )

    def set_planned_trials(self, system: SystemTrials, case_indexes: Iterable[int], trial_count: int) -> None:
        """Record that the source planned `trial_count` trials for each case in `case_indexes`."""
        if trial_count > MAX_REPEAT:
            raise self.location.make_error(
                f"{trial_count:,} trials of a case is over the limit of {MAX_REPEAT:,}."
            )
        system.planned_trials.update(dict.fromkeys(case_indexes, trial_count))

    def record_reported_metric(self, system: str, name: str, value: float, explanation: str) -> None:
        """Record the aggregate `value` that the tool reported, with an `explanation` of its method."""
        fraction = self.scale.normalize(value) if self.scale.applied else value
        if 0 <= fraction <= 1:
            self.reported_metrics[system] = SourceMetric(name=name, value=fraction, explanation=explanation)

    def check_trial_limit(self, trial_count: int) -> None:
        if trial_count > MAX_TRIALS:
            raise self.location.make_error(f"the results exceed the limit of {MAX_TRIALS:,} trials.")

    def build_run(
        self,
        suite: str | None = None,
        started: str | None = None,
        *,
        version: str | None = None,
        files: Iterable[Path] = (),
        columns: dict[str, str] | None = None,
    ) -> Run:
        self.check_trial_limit(len(self.systems) * len(self.cases))
        planned_trials = {name: self._finalize_trials(system) for name, system in self.systems.items()}
        systems = {name: system for name, system in self.systems.items() if any(planned_trials[name])}
        self.notes += [f"Left out: {count:,} {reason}." for reason, count in self.excluded_counts.items()]
        if not any(any(system.trials) for system in systems.values()):
            raise self.location.make_error(" ".join(["there are no results in it.", *self.notes]))
        self._check_clusters()
        trial_count = sum(sum(map(len, system.trials)) for system in systems.values())
        planned = sum(map(sum, planned_trials.values()))
        self.check_trial_limit(planned)
        if trial_count < planned and not self.incomplete_reasons:
            self.incomplete_reasons.append(
                f"{planned:,} trials were planned, and the results hold {trial_count:,}."
            )
        imported = ImportMetadata(
            tool=self._tool,
            version=version,
            files=tuple(map(format_path, list(files) or filter(None, [self.path]))),
            metric=self._metric,
            metrics=self._metrics,
            scored=self.scale.scored,
            scale=(self.scale.worst, self.scale.best) if self.scale.applied else (0.0, 1.0),
            incomplete=" ".join(self.incomplete_reasons) or None,
            unordered=self.unordered,
            columns=columns or {},
            stated=self.reported_metrics,
            notes=tuple(self.notes),
        )
        header = RunHeader(
            format=RUN_FORMAT,
            id=self.path.absolute().name if self.path else self.name,
            suite=suite or self.name,
            started=started or "",
            variants=(),
            cases=len(self.cases),
            repeat=max(map(max, planned_trials.values())),
            imported=imported,
        )
        # Set the variants after construction, so that `Run` does not allocate a second list per case.
        run = Run(header, self.cases, str(self.path) if self.path else None)
        run.header = structs.replace(header, variants=tuple(system.info for system in systems.values()))
        run.trials = {name: system.trials for name, system in systems.items()}
        run.planned_trials = {name: planned_trials[name] for name in systems}
        return run

    def _finalize_trials(self, system: SystemTrials) -> tuple[int, ...]:
        if not system.sort_trials():
            self.unordered = True
        if self.cases:
            system.get_trials(len(self.cases) - 1)
        planned_trials = list(map(len, system.trials))
        for case_index, planned in system.planned_trials.items():
            planned_trials[case_index] = max(planned_trials[case_index], planned)
        return tuple(planned_trials)

    def _check_clusters(self) -> None:
        if not self.cluster:
            return
        missing_count = sum(case.cluster is None for case in self.cases)
        if missing_count == len(self.cases):
            advice = f" {format_suggestion(self.cluster, self._fields)}" if self._fields else ""
            raise self.location.make_error(f"no case has a value of {self.cluster!r} to cluster by.{advice}")
        if missing_count:
            self.notes.append(
                f"{missing_count:,} of the cases have no {self.cluster!r}, and are in no cluster."
            )


_SECRET_KEY = re.compile(
    r"key|secret|passw|credential|auth|cookie|token$|^headers?$|_headers$|^env$", re.IGNORECASE
)
_NON_SECRET_KEY = re.compile(
    r"(model|model_name|pretrained|revision|dtype|effort|verbosity|prompt|template|system_message|solver"
    r"|instructions|version|type|stop|until|tool_choice)$",
    re.IGNORECASE,
)
_NON_SECRET_VALUE = re.compile(r"true|false|none|auto|-?\d{0,6}\.?\d{1,6}", re.IGNORECASE)


def redact_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `settings` without empty values and keys that look like secrets.

    A string under an unknown key may be a secret, so it is replaced with its digest, which still reveals
    changes.
    """
    return {
        name: _redact_value(name, value)
        for name, value in (settings or {}).items()
        if value not in (None, {}, []) and not _SECRET_KEY.search(name)
    }


def _redact_value(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return redact_settings(value)
    if isinstance(value, list):
        return [_redact_value(name, item) for item in value]
    if not isinstance(value, str) or _NON_SECRET_VALUE.fullmatch(value):
        return value
    # A Python object's address differs from run to run.
    text = re.sub(r" at 0x[0-9a-f]+", "", value)
    return text if _NON_SECRET_KEY.search(name) else f"digest:{compute_optional_digest(text)}"


def drop_empty_settings(**settings: Any) -> dict[str, Any]:
    """Return the `settings` whose values are not `None` or empty."""
    return {name: value for name, value in settings.items() if value not in (None, "", {}, [])}
