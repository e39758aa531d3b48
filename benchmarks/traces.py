"""Time `traces grade` and `traces cases` on generated traces: `python benchmarks/traces.py 100 50000`."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import batched
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.otlp import DAY_S, make_agent_spans, make_document

_SUITE = "defaults:\n  assert: [{type: tool-call, value: lookup}, {type: contains, value: shipped}]\n"
_COMMANDS = (("grade", "traces.jsonl", "--split-at", "2026-03-02"), ("cases",))


def write_traces(path: Path, count: int) -> None:
    """Write `count` traces of five spans over two days. One in ten fails."""
    spans = (
        span
        for number in range(count)
        for span in make_agent_spans(
            number,
            f"Where is order {number}?",
            tool="lookup" if number % 10 else "refund",
            start_s=2 * DAY_S * number / count,
        )
    )
    with path.open("w") as file:
        file.writelines(
            json.dumps(make_document(*batch)) + "\n" for batch in batched(spans, 512, strict=False)
        )


def measure_commands(count: int, directory: Path) -> None:
    (directory / "errorbar.yaml").write_text(_SUITE)
    write_traces(path := directory / "traces.jsonl", count)
    print(f"{count:,} traces, {path.stat().st_size / 1e6:.1f} MB")
    for arguments in _COMMANDS:
        command = [sys.executable, "-m", "errorbar", "traces", *arguments]
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        print(
            f"  {arguments[0]}: {usage.ru_utime + usage.ru_stime:.1f} CPU seconds, "
            f"{usage.ru_maxrss / 1024:.0f} MB, exit code {process.returncode}"
        )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            measure_commands(int(argument), Path(directory))
