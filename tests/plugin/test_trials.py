import pytest


def test_function_fixtures_are_per_trial_and_module_fixtures_are_shared(session):
    session.write(
        "test_it.py",
        """
        import pytest
        EVENTS = []

        @pytest.fixture(scope="module")
        def module_fixture():
            EVENTS.append("setup")

        @pytest.fixture
        def items():
            yield []
            EVENTS.append("teardown")

        class TestIt:
            @pytest.mark.errorbar(repeat=3, tags="policy")
            def test_it(self, module_fixture, items, tmp_path, errorbar_trial):
                assert not items and not vars(self) and not list(tmp_path.iterdir())
                items.append(1), (tmp_path / "x").touch()
                self.used = True
                EVENTS.append(errorbar_trial.index)

        def test_after():
            assert EVENTS == ["setup", 0, "teardown", 1, "teardown", 2, "teardown"]
        """,
    )
    result = session.run()
    assert (result.exit_code, session.outcome_counts) == (0, (3, 0, 0)), result.output
    assert "2 passed" in result.output
    assert list(session.report.variants[0].by_tag) == ["policy"]


def test_ungated_failed_trial_fails_test_and_is_stored(session):
    session.write_scripted_tests({"a": "P", "b": "PFP"}, "repeat=3")
    result = session.run()
    assert (result.exit_code, session.outcome_counts) == (1, (5, 1, 0))
    assert "1 failed, 1 passed" in result.output
    assert "2 of 3 trials passed" in result.output
    trials = session.project.read_trials("test_bot.py::test_bot[b]")
    assert [trial["output"] for trial in trials] == ["yes", "no", "yes"]


def test_only_call_phase_assertion_is_failure_and_other_exceptions_are_errors(session):
    session.write(
        "test_it.py",
        """
        import pytest
        pytestmark = pytest.mark.errorbar(repeat=2)

        @pytest.fixture
        def before():
            assert False

        @pytest.fixture
        def after():
            yield
            assert False

        def test_before(before): pass
        def test_after(after): pass
        def test_raises(): raise KeyError
        def test_fail(): pytest.fail("no")
        """,
    )
    assert (session.run().exit_code, session.outcome_counts, session.report.verdict) == (
        1,
        (0, 2, 6),
        "error",
    )


def test_skipped_and_xfailed_tests_run_once_and_are_not_counted(session):
    session.write(
        "test_a.py",
        """
        import pytest
        pytestmark = pytest.mark.errorbar(repeat=3)

        def test_runs(): pass
        @pytest.mark.xfail
        def test_known(): assert False
        @pytest.mark.skip
        def test_skipped(): pass
        """,
    )
    session.write("test_b.py", "def test_next(): pass")
    result = session.run()
    assert (result.exit_code, session.outcome_counts, session.report.verdict) == (0, (3, 0, 0), "pass"), (
        result.output
    )
    assert "2 passed, 1 skipped, 1 xfailed" in result.output


def test_skip_after_the_first_trial_is_an_error(session):
    session.write_scripted_tests({"a": "PS"}, "repeat=2")
    assert (session.run().exit_code, session.outcome_counts) == (1, (1, 0, 1))


@pytest.mark.parametrize(
    "plugin",
    [(), ("-p", "asyncio", "--asyncio-mode=auto", "-o", "asyncio_default_fixture_loop_scope=function")],
)
def test_async_tests_are_awaited_in_every_trial(session, plugin):
    session.write(
        "test_it.py",
        """
        import asyncio, pytest

        class TestIt:
            @pytest.mark.errorbar(repeat=3)
            async def test_it(self, errorbar_trial):
                await asyncio.sleep(0)
                assert errorbar_trial.index != 1
        """,
    )
    assert (session.run(*plugin).exit_code, session.outcome_counts) == (1, (2, 1, 0))


def test_seeds_differ_between_trials_and_not_between_runs(session):
    session.write_scripted_tests({"a": "P", "b": "P"}, "repeat=2")
    seeds = []
    for _ in range(2):
        session.run("--errorbar-seed=7")
        seeds.append([row["seed"] for row in session.report.trial_rows()])
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 4


def test_repeat_flag_overrides_marker_which_overrides_ini_key(session):
    session.write_scripted_tests({"a": "P"}, "repeat=2")
    session.run("-o", "errorbar_repeat=5")
    assert session.outcome_counts == (2, 0, 0)
    session.run("--errorbar-repeat=3")
    assert session.outcome_counts == (3, 0, 0)


@pytest.mark.parametrize(
    ("marker", "flags", "message"),
    [
        ("repeats=2", [], "Did you mean 'repeat'?"),
        ("repeat=0", [], ">= 1"),
        ("", ["--errorbar-min-pass-rate=80"], "--errorbar-min-pass-rate"),
        ("", ["--errorbar-min-pass-rate=80%"], "cannot show a pass rate"),
        ("", ["--errorbar-against=baseline"], "pytest --errorbar-record"),
        ("", ["--errorbar-record", "-k", "nothing"], "no test with the errorbar marker"),
    ],
)
def test_invalid_marker_or_flag_is_rejected_before_any_trial(session, marker, flags, message):
    session.write_scripted_tests({"a": "P"}, marker)
    result = session.run(*flags)
    assert (result.exit_code, session.project.calls) == (pytest.ExitCode.USAGE_ERROR, [])
    assert message in result.output


def test_session_without_marked_tests_imports_only_hooks_and_option_table(session):
    session.write(
        "test_it.py",
        """
        import sys

        def test_it():
            loaded = {name for name in sys.modules if name.startswith(("errorbar", "numpy", "msgspec"))}
            assert loaded == {
                "errorbar",
                "errorbar.pytest_plugin",
                "errorbar.pytest_plugin.hooks",
                "errorbar.records",
                "errorbar.records.gate_options",
            }
        """,
    )
    result = session.spawn()
    assert result.exit_code == 0, result.output
    assert not (session.project.directory / ".errorbar").exists()
