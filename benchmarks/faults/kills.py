"""Send SIGKILL at random times, resume, and compare the run with the endpoint's recorded calls."""

import itertools
import json
import re
import signal
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from benchmarks.faults.endpoint import FaultyEndpoint
from benchmarks.faults.environment import (
    FORCE_RELAY_PRELUDE,
    FaultEnvironment,
    annotate_failure,
    assert_same_totals,
    extract_totals,
    wait_until,
)

KILLS_PER_RUN = 5


@dataclass(frozen=True)
class KillScenario:
    cases: int
    concurrency: int
    delay_s: float = 0.005
    flags: tuple = ()
    judged: bool = False
    gated: bool = False
    relayed: bool = False


SCENARIOS = {
    "plain": KillScenario(200, 8, flags=("--repeat", 3)),
    "judged": KillScenario(200, 8, judged=True),
    "adaptive gate": KillScenario(200, 8, flags=("--against", "baseline"), gated=True),
    "large, second process": KillScenario(10_000, 64, delay_s=0, relayed=True),
    "large and judged, second process": KillScenario(5_000, 64, delay_s=0, judged=True, relayed=True),
}


@dataclass
class KillCounts:
    kills: int = 0
    with_second_process: int = 0
    lost_calls: list = field(default_factory=list)
    """For each kill, the calls that reached the endpoint and whose response was not saved."""


def kill_and_resume(directory, kind, kills, rng):
    """Kill and resume runs. Raise `AssertionError` if a trial is lost or repeated, or totals differ."""
    with FaultyEndpoint(delay_s=kind.delay_s) as endpoint:

        def create_environment(name):
            environment = FaultEnvironment(
                directory / name,
                endpoint,
                kind.cases,
                judged=kind.judged,
                prelude=FORCE_RELAY_PRELUDE if kind.relayed else "",
            )
            for baseline in directory.glob("recording/*.baseline.json"):
                (environment.directory / baseline.name).write_bytes(baseline.read_bytes())
            return environment

        if kind.gated:
            assert (
                create_environment("recording")
                .run_cli("baseline", "record", "--seed", 0, "-j", 64)
                .returncode
                == 0
            )
            # Slightly worse, so that the gate needs several rounds.
            endpoint.pass_rate -= 0.03
        flags = (*kind.flags, "-j", kind.concurrency, "--seed", 1)
        endpoint.calls.clear()
        started = time.monotonic()
        expected = extract_totals(create_environment("unbroken").run(*flags))
        first, *_, last = endpoint.calls
        pace = (first.arrived_s - started, len(endpoint.calls), time.monotonic() - last.arrived_s)
        kill_counts, number = KillCounts(), 0
        while kill_counts.kills < kills:
            number += 1
            with annotate_failure(f"in {directory / str(number)}"):
                _run_with_kills(
                    create_environment(str(number)), kind, flags, pace, expected, kill_counts, kills, rng
                )
        return kill_counts


def _run_with_kills(environment, kind, flags, pace, expected, kill_counts, kills, rng):
    recorded_calls, (start_s, calls, end_s) = environment.endpoint.calls, pace
    recorded_calls.clear()
    # A kill time is a call count plus a delay. Some fall in start-up, and some in reporting.
    kill_fractions = sorted(
        rng.uniform(-0.1, 1.1) for _ in range(min(KILLS_PER_RUN, kills - kill_counts.kills))
    )
    states = [[]]
    for attempt, kill_fraction in enumerate(kill_fractions):
        process = environment.start_cli(
            "run", *_select_flags(environment, flags), key=f"attempt-{attempt}", stdout=subprocess.DEVNULL
        )
        due = len(recorded_calls) + int(min(kill_fraction, 1) * calls) - len(_extract_saved_calls(states[-1]))
        wait_until(
            600, lambda due=due, process=process: len(recorded_calls) >= due or process.poll() is not None
        )
        time.sleep(rng.uniform(0, start_s if kill_fraction < 0 else end_s if kill_fraction > 1 else 0.005))
        children = psutil.Process(process.pid).children() if process.poll() is None else []
        relayed = any(_is_relay(child) for child in children)
        process.kill()
        assert "Traceback" not in (stderr := process.communicate()[1]), stderr
        assert process.returncode in (-signal.SIGKILL, expected["exit"]), stderr
        assert wait_until(10, lambda: not environment.list_processes()), (
            f"left behind: {environment.list_processes()}"
        )
        kill_counts.kills += process.returncode == -signal.SIGKILL
        kill_counts.with_second_process += relayed
        states.append(environment.read_trial_lines())
    completed = environment.run(*_select_flags(environment, flags), key=f"attempt-{len(kill_fractions)}")
    states.append(environment.read_trial_lines())
    assert_same_totals(extract_totals(completed), expected)
    assert len(environment.list_run_files()) == 1
    *lost, at_the_end = _count_lost_calls(recorded_calls, states)
    assert at_the_end == 0
    assert max(lost) <= kind.concurrency, lost
    assert len(recorded_calls) == calls + sum(lost)
    kill_counts.lost_calls += lost


def _select_flags(environment, flags):
    return ["--resume"] if environment.list_run_files() else flags


def _is_relay(process):
    try:
        return "errorbar.providers.relay_process" in process.cmdline()
    except psutil.Error:
        return False


def _extract_saved_calls(lines):
    """Return the numbers of the calls whose responses are stored in `lines`."""
    texts = (json.dumps([line.get("output"), line.get("checks")]) for line in lines)
    return {int(number) for text in texts for number in re.findall(r"#(\d+)", text)}


def _count_lost_calls(recorded_calls, states):
    """Return the lost calls per attempt. `states` has the run's lines before and after each attempt."""
    finished = Counter((line["case"], line["index"]) for line in states[-1] if line["outcome"] != "error")
    assert set(finished.values()) == {1}, "a trial finished twice"
    saved, lost = _extract_saved_calls(states[-1]), []
    for attempt, (before, after) in enumerate(itertools.pairwise(states)):
        assert after[: len(before)] == before, "a line was lost"
        answered = {(line["case"], line["seed"]) for line in before if "output" in line}
        graded = {(line["case"], line["seed"]) for line in before if line["outcome"] != "error"}
        selected = [call for call in recorded_calls if call.key == f"attempt-{attempt}"]
        repeated = [call for call in selected if call.trial in (graded if call.judge else answered)]
        assert not repeated, f"paid for twice: {repeated[:3]}"
        lost.append(sum(call.number not in saved for call in selected))
    return lost
