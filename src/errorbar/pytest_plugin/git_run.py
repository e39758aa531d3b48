"""Pair a session's run with the merge base, and connect it to the trial history."""

import contextlib
import pickle
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pytest
from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis import create_sampling_plan
from errorbar.analysis.git_comparison import has_history
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations import git_gate
from errorbar.operations.base_runtime.artifacts import ArtifactCheck
from errorbar.operations.base_system import make_base_error
from errorbar.parsing.location import SourceLocation
from errorbar.pytest_plugin.base_setup import BaseTestsBuilder
from errorbar.pytest_plugin.base_tests import BaseTests
from errorbar.pytest_plugin.definitions import TestDefinition
from errorbar.pytest_plugin.run_setup import BASE_VARIANT_NAME, VARIANT_NAME
from errorbar.pytest_plugin.settings import PluginSettings
from errorbar.records.run import Run
from errorbar.store import StateDirectory
from errorbar.store.acceptances import get_test_suite_path
from errorbar.suite import Case, LoadedSuite, SecretRegistry, ToolRegistry, Variant
from errorbar.suite.prompts import PromptTemplate
from errorbar.user_code.closure_fingerprint import digest_data
from errorbar.version import VERSION


class GitSession(Struct, frozen=True):
    run: Run
    base_tests: BaseTests
    history_suite: LoadedSuite
    """The tests as the cases of a suite, which is how the history identifies them."""
    artifact_checks: list[ArtifactCheck]

    def find_rebuilt_artifact(self) -> str | None:
        """Return why an ignored file that the base read may contain head's change, or `None`."""
        reasons = (
            check.find_rebuilt_artifact(has_history=has_history(self.run)) for check in self.artifact_checks
        )
        return next(filter(None, reasons), None)


def open_git_session(
    config: pytest.Config,
    settings: PluginSettings,
    run: Run,
    collected: dict[str, Any],
    monitor: RunMonitor,
    secrets: SecretRegistry,
    exit_stack: contextlib.ExitStack,
) -> GitSession:
    """Start the base of the new `run`. Raise `InputError` if it cannot run the tests that it should."""
    if not settings.git_ref:
        raise InputError("--against git: needs a branch, a tag or a commit, as in --against git:main.")
    tests: list[TestDefinition] = pickle.loads(collected["definitions"])
    try:
        builder = BaseTestsBuilder(config, settings, settings.git_ref, exit_stack)
        git = builder.start_base(tests, collected["deselected_ids"], (VARIANT_NAME, BASE_VARIANT_NAME))
    except (InputError, OSError) as error:
        raise make_base_error(str(error), secrets) from None
    base_variants = (replace(run.header.variants[0], name=BASE_VARIANT_NAME),)
    run = git_gate.create_paired_run(run, git, base_variants, StateDirectory(settings.root))
    suite = _build_history_suite(run, tests, builder.exact_ids, settings.root, secrets)
    git_gate.attach_history(run, suite, monitor, allow_calls=False)
    builder.tests.first_round = _plan_first_round(run, builder.tests.bindings)
    assert run.base is not None
    run.base.planned_trials[BASE_VARIANT_NAME] = tuple(builder.tests.first_round.values())
    create_sampling_plan(run)
    return GitSession(run, builder.tests, suite, builder.artifact_checks)


def _plan_first_round(run: Run, bound_ids: Collection[str]) -> dict[str, int]:
    """Return the base trials of each case that run beside head's first, as the gate would request them."""
    assert run.base is not None
    history = run.history.variants.get(VARIANT_NAME)
    counts = {}
    for index, case in enumerate(run.cases):
        is_screened = run.header.sampling == "adaptive" and history and history.base[index].trial_count
        is_needed = run.base.planned_trials[BASE_VARIANT_NAME][index] or not is_screened
        counts[case.id] = run.planned_trials[VARIANT_NAME][index] if is_needed and case.id in bound_ids else 0
    return counts


def _build_history_suite(
    run: Run, tests: Sequence[TestDefinition], exact_ids: Collection[str], root: Path, secrets: SecretRegistry
) -> LoadedSuite:
    """Return a suite whose inputs include the assertions, because a test's trial cannot be regraded."""
    header, path = run.header, get_test_suite_path(root)
    assert header.git is not None
    location, cases = SourceLocation(path), []
    for test in tests:
        # A base trial with head's test files says nothing about the base of any other change.
        scope = None if test.id in exact_ids else header.git.fingerprints[VARIANT_NAME]
        digest = digest_data([test.id, test.assertions_digest, test.parameters_digest, scope, VERSION])
        cases.append(
            Case(
                id=test.id,
                vars={},
                tags=(),
                assertions=(),
                threshold=None,
                inputs_digest=digest,
                fingerprint=digest,
                location=location,
            )
        )
    variant = Variant(
        info=header.variants[0],
        prompt=PromptTemplate(VARIANT_NAME, None, location),
        tool_registry=ToolRegistry((), 0, root, location),
        source={},
    )
    return LoadedSuite(
        name=header.suite,
        path=path,
        variants=(variant,),
        cases=tuple(cases),
        all_cases=tuple(cases),
        splits=(),
        other_split_cases=(),
        judges={},
        filtered=header.filtered,
        repeat=header.options.repeat,
        seed=header.seed,
        concurrency=1,
        requests_per_minute=None,
        max_cost=None,
        resend=False,
        target_delta=header.target_delta,
        gate=header.gate,
        secrets=secrets,
    )
