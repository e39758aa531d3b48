import shutil

import pytest
from support.project import make_scripts

MARKED_PREFIX = "import os, pathlib, pytest\n@pytest.mark.errorbar(repeat=3)\n"
SECRET = "sk-0123456789abcdefghij"
INI = "[pytest]\nerrorbar_against = baseline\n"


def test_each_trial_gets_copy_of_container_parameters(session):
    session.write(
        "test_it.py",
        """
        import dataclasses, threading, pytest
        LOCK = threading.Lock()

        @dataclasses.dataclass
        class Case:
            must: list

        @pytest.mark.errorbar(repeat=3)
        @pytest.mark.parametrize("data", [{"case": Case(["paris"]), "lock": LOCK}])
        def test_it(data):
            if data["lock"] is not LOCK:
                raise RuntimeError
            while data["case"].must:
                assert data["case"].must.pop() in "wrong"
        """,
    )
    assert (session.run().exit_code, session.outcome_counts) == (1, (0, 3, 0))


@pytest.mark.parametrize("data", ["numpy.zeros(1)", "numpy.array([0], object)", "pandas.Series([0])"])
def test_each_trial_gets_copy_of_array_parameter(session, data):
    pytest.importorskip(library := data.partition(".")[0])
    test = "def test_it(data):\n    data[0] += 1\n    assert data[0] > 1\n"
    session.write(
        "test_it.py", f"import {library}\n{MARKED_PREFIX}@pytest.mark.parametrize('data', [{data}])\n{test}"
    )
    assert (session.run().exit_code, session.outcome_counts) == (1, (0, 3, 0))


def test_recording_is_rejected_when_baseline_test_is_skipped(session):
    session.write_scripted_tests(make_scripts(3, "P") | {"never": "S"})
    assert [session.run("--errorbar-record").exit_code for _ in range(2)] == [0, 0]
    before = (file := session.project.directory / "pytest.baseline.json").read_text()
    session.write_scripted_tests(make_scripts(3, "P") | {"c0": "S"})
    result = session.run("--errorbar-record")
    assert (result.exit_code, file.read_text()) == (1, before)
    assert "would go ungated" in result.output


@pytest.mark.parametrize(("ids", "code"), [(None, 4), (["main"], 0)])
def test_credential_in_a_parameter_is_never_saved(session, monkeypatch, ids, code):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    mark = f"@pytest.mark.parametrize('key', [os.environ['MY_API_KEY']], ids={ids})"
    session.write("test_it.py", f"{MARKED_PREFIX}{mark}\ndef test_it(key): pass")
    result = session.run("--errorbar-record", "-p", "no:cacheprovider")
    assert (result.exit_code, "ids=" in result.output) == (code, bool(code))
    files = [file for file in session.project.directory.rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("kind", ["str", "pathlib.Path"])
def test_baseline_with_path_parameters_matches_in_another_checkout(session, kind):
    paths = f"[{kind}(pathlib.Path(__file__).parent / name) for name in 'abcdef']"
    session.write("one/pytest.ini", "[pytest]\n")
    session.write(
        "one/test_it.py", f"{MARKED_PREFIX}@pytest.mark.parametrize('p', {paths})\ndef test_it(p): pass"
    )
    assert session.run("one", "--errorbar-record").exit_code == 0
    shutil.copytree("one", "two")
    result = session.run("two", "--errorbar-against=baseline")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("def", []),
        ("async def", []),
        (
            "@pytest.mark.asyncio\nasync def",
            ["-p", "pytest_asyncio.plugin", "-o", "asyncio_default_fixture_loop_scope=function"],
        ),
        ("@pytest.mark.anyio\nasync def", ["-p", "anyio.pytest_plugin"]),
    ],
)
def test_returned_value_is_an_error(session, start, flags):
    session.write(
        "test_it.py",
        f"{MARKED_PREFIX}{start} test_it(): return False\n{MARKED_PREFIX}{start} test_ok(): pass",
    )
    result = session.run(*flags)
    assert (result.exit_code, session.outcome_counts) == (1, (3, 0, 3)), result.output
    assert "Use assert" in result.output


@pytest.fixture
def gated_session(session):
    session.write_scripted_tests(make_scripts(6, "P"))
    session.run("--errorbar-record")
    session.write("pytest.ini", INI)
    return session


@pytest.mark.parametrize("subset", [["-k", "test_new"], ["test_new.py"], ["test_new.py::test_new"]])
def test_ini_gate_is_not_applied_when_only_new_tests_are_selected(gated_session, subset):
    for passes in (True, False):
        gated_session.write("test_new.py", f"{MARKED_PREFIX}def test_new(): assert {passes}")
        result = gated_session.run(*subset)
        assert (result.exit_code, sum(gated_session.outcome_counts)) == (int(not passes), 3), result.output
        assert "the gate was not applied" in result.output
    assert gated_session.run(*subset, "--errorbar-against=baseline").exit_code == 4


def test_new_test_that_always_fails_fails_the_gate(gated_session):
    gated_session.write("test_new.py", f"{MARKED_PREFIX}def test_new(): assert False")
    result = gated_session.run()
    assert (result.exit_code, "1 new case failed" in result.output, "xfail" in result.output) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("name", ["test_bot", "test_renamed"])
@pytest.mark.parametrize("flags", [[], ["test_bot.py"], ["-k", "not c0"]])
def test_rewriting_every_test_does_not_bypass_gate(gated_session, name, flags):
    file = gated_session.project.directory / "test_bot.py"
    file.write_text(file.read_text().replace("test_bot", name).replace('== "yes"', '!= "no"'))
    assert gated_session.run(*flags).exit_code == 4
