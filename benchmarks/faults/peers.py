"""Count each tool's 429s under a rate limit: python -m benchmarks.faults.peers (flags of benchmarks.peers)"""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.faults.endpoint import FaultyEndpoint
from benchmarks.faults.traffic import RATE_LIMIT_PER_S, ServerRateLimiter
from benchmarks.overhead import write_cases
from benchmarks.peers.__main__ import Workload, parse_arguments
from benchmarks.peers.tools import generate_questions

WORKLOAD = Workload(200, concurrency=8)


def measure_rate_limited_tool(tool, directory, retry_after):
    """Return the 429 count, the answered case count, and the seconds from first to last call."""
    (directory / "home").mkdir()
    write_cases(directory, generate_questions(WORKLOAD.cases))
    with FaultyEndpoint(ServerRateLimiter(RATE_LIMIT_PER_S, retry_after)) as endpoint:
        command = tool.prepare_command(directory, endpoint.url, WORKLOAD)
        completed = subprocess.run(
            command, cwd=directory, env=tool.build_environment(directory), capture_output=True
        )
    recorded_calls = endpoint.calls
    assert recorded_calls, completed.stderr
    answered = {call.case for call in recorded_calls if not call.fault}
    return (
        sum(bool(call.fault) for call in recorded_calls),
        len(answered),
        recorded_calls[-1].arrived_s - recorded_calls[0].arrived_s,
    )


if __name__ == "__main__":
    print("| side | Retry-After | rejections | answered | seconds |\n|---|---|---|---|---|")
    for name, tool in parse_arguments()[1].items():
        for retry_after in (None, "1"):
            with tempfile.TemporaryDirectory() as directory:
                cells = "{} | {} | {:.1f}".format(
                    *measure_rate_limited_tool(tool, Path(directory), retry_after)
                )
            print(f"| {name} | {retry_after or 'none'} | {cells} |", flush=True)
