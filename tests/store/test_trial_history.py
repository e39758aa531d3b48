"""The trial history store is bounded, and survives corruption, kills and concurrent writers."""

import contextlib
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from errorbar.records.run import TrialDetail
from errorbar.records.trial_history import TrialGrade
from errorbar.store import trial_history
from errorbar.store.trial_history import HISTORY_FILE_NAME, StoredTrial, TrialHistory

GRADES = {"checks": TrialGrade(False, 0.25)}


@contextlib.contextmanager
def open_store(directory, notices=None):
    on_notice = pytest.fail if notices is None else notices.append
    with contextlib.closing(TrialHistory(directory, on_notice)) as history:
        yield history


def add_trials(history, trial_ids, output="no", system="system"):
    answer = TrialDetail(variant="v", case="c", index=0, outcome="fail", output=output)
    with history.begin_write():
        trials = history.read_trials(system).get("inputs", [])
        for trial_id in trial_ids:
            history.write_trial(trial_id, GRADES, answer)
            trials.append(StoredTrial(trial_id, GRADES, True))
        history.write_manifest(system, {"inputs": trials})
        history.evict_rows()


def list_trial_ids(history, system="system"):
    return [trial.id for trial in history.read_trials(system).get("inputs", [])]


def test_least_recently_used_system_is_evicted_with_its_trials(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_history, "_MAX_SYSTEMS", 2)
    with open_store(tmp_path) as history:
        for trial_id, system in enumerate("abac"):
            add_trials(history, [trial_id], system=system)
        assert [list_trial_ids(history, system) for system in "abc"] == [[0, 2], [], [3]]
        assert history.read_answer(1) is None


def test_trial_count_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_history, "_MAX_TRIALS", 3)
    with open_store(tmp_path) as history:
        add_trials(history, range(5))
        assert list_trial_ids(history) == [0, 1, 2]


def test_file_size_is_bounded_by_evicting_answers_and_keeping_grades(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_history, "_MAX_TOTAL_ANSWER_BYTES", 200_000)
    with open_store(tmp_path) as history:
        for trial_id in range(30):
            add_trials(history, [trial_id], os.urandom(20_000).hex())
        trials = history.read_trials("system")["inputs"]
    assert [trial.has_answer for trial in trials] == [False] * 22 + [True] * 8
    assert (tmp_path / HISTORY_FILE_NAME).stat().st_size < 260_000


def test_history_expires_after_thirty_days_without_use(tmp_path, monkeypatch):
    now_s = time.time()
    with open_store(tmp_path) as history:
        add_trials(history, [0])
        monkeypatch.setattr(time, "time", lambda: now_s + 29 * 86_400)
        assert list_trial_ids(history) == [0]
        monkeypatch.setattr(time, "time", lambda: now_s + 31 * 86_400)
        assert list_trial_ids(history) == []


def test_oversized_answer_keeps_only_its_grades(tmp_path):
    with open_store(tmp_path) as history:
        add_trials(history, [0], os.urandom(2**20 + 1000).hex())
        assert history.read_trials("system") == {"inputs": [StoredTrial(0, GRADES, False)]}


def test_file_that_is_not_a_database_is_replaced(tmp_path):
    (tmp_path / HISTORY_FILE_NAME).write_bytes(b"not a database" * 100)
    notices = []
    with open_store(tmp_path, notices) as history:
        add_trials(history, [0])
        assert list_trial_ids(history) == []
    assert len(notices) == 1
    with open_store(tmp_path) as history:
        add_trials(history, [1])
        assert list_trial_ids(history) == [1]


def test_corrupt_bytes_never_change_or_duplicate_a_trial(tmp_path):
    with open_store(tmp_path) as history:
        add_trials(history, range(30))
    content, generator = (tmp_path / HISTORY_FILE_NAME).read_bytes(), random.Random(0)
    offsets = [offset for offset, byte in enumerate(content) if byte]
    for number in range(300):
        corrupted = bytearray(content)
        for offset in generator.sample(offsets, 4):
            corrupted[offset] ^= 1 << generator.randrange(8)
        (directory := tmp_path / str(number)).mkdir()
        (directory / HISTORY_FILE_NAME).write_bytes(corrupted)
        with open_store(directory, []) as history:
            trials = history.read_trials("system").get("inputs", [])
            assert len({trial.id for trial in trials}) == len(trials)
            for trial in trials:
                answer = history.read_answer(trial.id)
                assert (trial.grades, answer.output if answer else "no") == (GRADES, "no")
            history.evict_rows()


def test_locked_history_is_skipped_and_not_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_history, "_BUSY_TIMEOUT_S", 0.01)
    notices = []
    with open_store(tmp_path, notices) as history:
        add_trials(history, [0])
        with contextlib.closing(sqlite3.connect(history.path)) as other_connection:
            other_connection.execute("BEGIN EXCLUSIVE")
            add_trials(history, [1])
    assert len(notices) == 1
    with open_store(tmp_path) as history:
        assert list_trial_ids(history) == [0]


_WRITER_SCRIPT = """
import os, pathlib, signal, sys
from errorbar.store.trial_history import StoredTrial, TrialHistory, compute_trial_id

history, name = TrialHistory(pathlib.Path(sys.argv[1]), sys.exit), sys.argv[2]
for batch in range(5):
    with history.begin_write():
        trials = history.read_trials("system").get("inputs", [])
        for number in range(10):
            trials.append(StoredTrial(compute_trial_id(name, batch, number), {}, False))
            history.write_trial(trials[-1].id, {}, None)
        history.write_manifest("system", {"inputs": trials})
        if name == "killed":
            # More than SQLite's page cache, so that uncommitted pages reach the file.
            history.write_manifest("large", {"x" * 5_000_000: trials})
            os.kill(os.getpid(), signal.SIGKILL)
        history.evict_rows()
"""


def test_concurrent_writers_lose_nothing_and_a_killed_writer_adds_nothing(tmp_path):
    names = ["a", "b", "killed", "c"]
    processes = [subprocess.Popen([sys.executable, "-c", _WRITER_SCRIPT, tmp_path, name]) for name in names]
    assert [process.wait() for process in processes] == [0, 0, -signal.SIGKILL, 0]
    with open_store(tmp_path) as history:
        assert len(list_trial_ids(history)) == 150


@pytest.mark.parametrize("layout", ["file", "linked directory", "linked file"])
def test_committed_history_is_neither_read_nor_written(project, layout):
    state_root = project.directory / ".errorbar"
    source = state_root if layout == "file" else project.directory / "forged"
    with open_store(source) as history:
        add_trials(history, [0])
    if layout == "linked directory":
        state_root.symlink_to("forged")
    elif layout == "linked file":
        state_root.mkdir()
        (state_root / HISTORY_FILE_NAME).symlink_to(history.path.rename(source / "data.bin"))
    project.commit()
    content, notices = (state_root / HISTORY_FILE_NAME).read_bytes(), []
    with open_store(state_root, notices) as history:
        add_trials(history, [1])
        assert list_trial_ids(history) == []
    assert "Remove it from the repository" in notices[0]
    assert (state_root / HISTORY_FILE_NAME).read_bytes() == content


def test_untracked_history_in_a_repository_is_read(project):
    project.commit()
    with open_store(project.directory / ".errorbar") as history:
        add_trials(history, [0])
    with open_store(project.directory / ".errorbar") as history:
        assert list_trial_ids(history) == [0]
