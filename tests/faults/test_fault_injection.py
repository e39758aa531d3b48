"""A fast subset of `python -m benchmarks.faults`, whose functions contain the assertions."""

import random

from benchmarks.faults import kills, storage, traffic
from benchmarks.faults.endpoint import FaultyEndpoint

SHORT_BACKOFF_SOURCE = "from errorbar.engine import retry as caller; caller._INITIAL_BACKOFF_S = 0.005"


def test_judged_run_resumes_after_random_kills(tmp_path):
    tally = kills.kill_and_resume(tmp_path, kills.KillScenario(40, 4, judged=True), 2, random.Random(3))
    assert sum(tally.lost_calls) > 0


def test_every_trial_is_counted_under_injected_endpoint_faults(tmp_path):
    faults = [name for name in traffic.FAULTS if name != "429"]
    counts = traffic.run_with_faults(
        tmp_path / "s", faults, 1, 100, 0.3, prelude=SHORT_BACKOFF_SOURCE, timeout_s=0.5
    )
    assert 0 < counts.errored < counts.faults


def test_full_disk_leaves_no_partial_file_and_no_verdict(tmp_path):
    with FaultyEndpoint() as endpoint:
        disk = storage.FullDiskScenario(tmp_path / "s", endpoint, storage.limit_file_size)
        baseline_offset = disk.content.index(b'{"kind":"against"') + 100
        assert disk.run_gate(baseline_offset, "--no-cache") == "run file"
        assert (disk.set_baseline(100), disk.write_report(100, "r.md")) == ("baseline", "report")
