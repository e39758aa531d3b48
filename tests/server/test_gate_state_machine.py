"""Stateful property test: a regressed system never passes without a reported exclusion."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support.project import make_scripts
from support.team import TeamServer

HEALTHY = make_scripts(10, "P")
BROKEN_IDS = ("c0", "c1", "c2", "c3")
SUITE_EDITS = {
    "notes": lambda case: case | {"vars": case["vars"] | {"notes": "edited"}},
    "weaken": lambda case: case | {"assert": [{"type": "regex", "value": "."}]},
    "reword": lambda case: case | {"assert": [{"type": "icontains", "value": "yes"}]},
    "holdout": lambda case: case | {"split": "holdout"},
    "expect_failure": lambda case: case | {"expect_failure": True},
    "rename": lambda case: case | {"id": f"{case['id']}-renamed"},
    "remove": lambda case: None,
    "restore": lambda case: case,
}
# Each trial fails, or a case's first call in each new run raises and a retry would pass.
FAULTS = {
    "wrong answer": "return 'no'",
    "crash once": "return 'yes' if (marker := Path('.errorbar', key)).exists() else marker.touch() or 1 / 0",
}
REFERENCES = st.sampled_from(["baseline", "latest", "server:baseline"])


def create_case(key):
    return {"id": key, "vars": {"key": key, "notes": ""}, "assert": [{"type": "contains", "value": "yes"}]}


class GateStateMachine(RuleBasedStateMachine):
    def __init__(self, project, server, monkeypatch):
        super().__init__()
        self.project, self.server, self.monkeypatch = project, server, monkeypatch
        self.edits = dict.fromkeys(BROKEN_IDS, "restore")
        self.excluded = set()
        """The ids of the broken cases that a command has reported as excluded."""

    @initialize(fault=st.sampled_from(sorted(FAULTS)))
    def record_baseline_and_break_system(self, fault):
        self.project.directory = Path(tempfile.mkdtemp(dir=self.server.directory.parent))
        os.chdir(self.project.directory)
        self.monkeypatch.setenv(
            "ERRORBAR_API_KEY", self.server.create_key(self.server.make_unique_name("project"))
        )
        self.write_system("return 'yes'")
        self.write_suite()
        self.project.commit()
        assert self.project.run_cli("baseline", "record", "--repeat", 5).code == 0
        assert self.project.run_cli("share", "latest").code == 0
        assert self.project.run_cli("baseline", "pin", "--branch", "trunk").code == 0
        self.write_system(FAULTS[fault])
        self.project.commit()

    def write_system(self, fault):
        self.project.write(
            "bot.py",
            f"""
            from pathlib import Path
            def answer(request):
                if (key := request.vars["key"]) in {BROKEN_IDS}:
                    {fault}
                return "yes"
            """,
        )

    def write_suite(self):
        cases = (SUITE_EDITS[self.edits.get(key, "restore")](create_case(key)) for key in HEALTHY)
        self.project.write_suite(
            suite="s", providers=["python:bot.py:answer"], tests=list(filter(None, cases))
        )

    def reset_crashes(self):
        for key in BROKEN_IDS:
            Path(".errorbar", key).unlink(missing_ok=True)

    def run_command(self, *arguments):
        if "--resume" not in arguments and arguments[0] != "merge":
            self.reset_crashes()
        result = self.project.run_cli(*arguments, "--format", "json")
        assert "Traceback" not in result.err
        return result

    def check_verdict(self, result):
        if result.code != 0 or not result.json.get("comparisons"):
            return
        stated = {name.removesuffix("-renamed") for name in result.comparison["removed"]}
        stated |= set(result.comparison["edited"])
        if stated:
            assert "not compared" in result.json["summary"].splitlines()[0]
        self.excluded |= stated
        assert self.excluded >= set(BROKEN_IDS), result.json["summary"]

    @rule(edit=st.sampled_from(sorted(SUITE_EDITS)), case_count=st.sampled_from([2, 4]))
    def edit_suite(self, edit, case_count):
        self.edits |= dict.fromkeys(BROKEN_IDS[:case_count], edit)
        self.write_suite()
        self.project.write("revision.txt", os.urandom(8).hex())
        self.project.commit()

    @rule(reference=REFERENCES, share=st.booleans())
    def run_gate(self, reference, share):
        self.check_verdict(self.run_command("run", "--against", reference, *(["--share"] if share else [])))

    @rule(repeat=st.sampled_from([1, 5]))
    def run_and_share_without_gate(self, repeat):
        self.run_command("run", "--repeat", repeat, "--share")

    @rule()
    def resume_run(self):
        self.check_verdict(self.run_command("run", "--resume"))

    @rule()
    def merge_shards(self):
        shutil.rmtree(".errorbar/shards", ignore_errors=True)
        self.reset_crashes()
        for shard in ("1/2", "2/2"):
            self.project.run_cli("run", "--against", "baseline", "--shard", shard)
        self.check_verdict(self.run_command("merge", ".errorbar/shards", "--finish"))

    @rule(
        command=st.sampled_from(
            [
                ("record", "--update", "--repeat", 5),
                ("record", "--repeat", 5),
                ("record", "--deepen", "--repeat", 5),
                ("record", "--resume"),
                ("set", "latest"),
            ]
        )
    )
    def replace_baseline(self, command):
        if "--resume" not in command:
            self.reset_crashes()
        result = self.project.run_cli("baseline", *command)
        if result.code == 0 and (" removed" in result.out or " edited" in result.out):
            self.excluded |= {
                key for key, edit in self.edits.items() if edit in ("remove", "weaken", "holdout")
            }

    def teardown(self):
        if self.project.directory.joinpath("errorbar.baseline.json").exists():
            for reference in ("latest", "baseline", "server:baseline"):
                self.run_gate(reference, share=False)


@pytest.fixture
def team_server(tmp_path_factory, monkeypatch):
    with TeamServer(tmp_path_factory.mktemp("state-machine") / "data") as server:
        monkeypatch.setenv("ERRORBAR_SERVER", server.url)
        yield server


def test_regressed_system_never_passes_without_reported_exclusion(project, team_server, monkeypatch):
    run_state_machine_as_test(
        lambda: GateStateMachine(project, team_server, monkeypatch),
        settings=settings(
            max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", "15")),
            stateful_step_count=8,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
