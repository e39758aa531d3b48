"""The records of a run that is compared with the merge base of a git ref."""

from msgspec import Struct

GIT_PREFIX = "git:"
BASE_SUFFIX = "@base"
"""The suffix of the name of a base variant, and of the id of the base side of a run."""
ACCEPTANCE_SUFFIX = ".accepted"
"""The suffix of the directory that contains a suite's acceptance files."""


def parse_git_ref(against: str | None) -> str | None:
    """Return the ref in `against`, or `None` if `against` does not have the form `git:REF`."""
    return against.removeprefix(GIT_PREFIX) if against and against.startswith(GIT_PREFIX) else None


class Acceptance(Struct, frozen=True, kw_only=True):
    """An intended change to the named cases, which the gate does not test."""

    cases: tuple[str, ...]
    reason: str
    file: str
    """The path of the acceptance file, relative to the suite's directory."""
    metrics: tuple[str, ...] = ()
    """The ids of the metrics that may not block, such as `cost` or `class:fraud`."""


class SuiteChanges(Struct, frozen=True, kw_only=True):
    """The edits to the base's suite that could hide a drop, as case ids and setting names."""

    base_case_count: int = 0
    removed: tuple[str, ...] = ()
    moved: tuple[str, ...] = ()
    """The cases that moved to a split that the run does not select."""
    changed_inputs: tuple[str, ...] = ()
    changed_checks: tuple[str, ...] = ()
    """The cases with a removed or edited check, or with a new setting that allows failures."""
    changed_settings: tuple[str, ...] = ()

    @property
    def case_ids(self) -> tuple[str, ...]:
        return self.removed + self.moved + self.changed_inputs + self.changed_checks


class GitBase(Struct, frozen=True, kw_only=True):
    """The base of a run against git, and how the head differs from it."""

    ref: str
    commit: str
    """The merge base of `ref` and the head."""
    base_names: dict[str, str]
    """The name of each head variant's base variant. A variant that the head added is absent."""
    fingerprints: dict[str, str]
    """The system fingerprint of each variant of both sides, by name."""
    changed_files: tuple[str, ...] = ()
    suite_changes: SuiteChanges = SuiteChanges()
    known_failures: dict[str, str] = {}
    """For each case in `suite_changes` that got worse before it was edited: the id of that run."""
    hidden_drops: tuple[str, ...] = ()
    """The cases with edited checks that the head passes, although it is worse under the base's checks."""
    acceptances: tuple[Acceptance, ...] = ()
    new_tests: tuple[str, ...] = ()
    """The ids of the new pytest tests that cannot run on the base."""
    notes: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return GIT_PREFIX + self.ref

    @property
    def accepted_ids(self) -> set[str]:
        """The ids of the cases that the gate does not test."""
        return set(self.new_tests).union(*(acceptance.cases for acceptance in self.acceptances))

    @property
    def accepted_metrics(self) -> set[str]:
        return {metric for acceptance in self.acceptances for metric in acceptance.metrics}
