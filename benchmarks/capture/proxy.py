"""Measure the capture proxy of `exec` providers: CPU time per call and per trial, and attribution.

python benchmarks/capture/proxy.py
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.server import MockServer, make_chat_response

PROGRAM = """
import http.client, json, os, sys

_, _, authority, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
prompt, connection = sys.stdin.read(), http.client.HTTPConnection(authority)
messages = [{"role": "system", "content": "x" * 4000}, {"role": "user", "content": prompt}]
for _ in range(int(sys.argv[1])):
    body = json.dumps({"model": "a", "messages": messages})
    connection.request("POST", f"/{path}/chat/completions", body)
    connection.getresponse().read()
print(prompt)
"""
DRIVER = """
import sys, time
from errorbar.cli import invoke_cli
assert invoke_cli(["run", "--repeat", "1"]) == 0
print(time.process_time(), file=sys.stderr)
"""


def run_suite(
    url: str, command: list[str], case_count: int, *, capture: bool
) -> tuple[float, list[dict[str, Any]]]:
    """Return the CPU seconds of errorbar's own process, and the trials."""
    provider = {"type": "exec", "command": command, "input": "text", "capture": capture}
    suite = {
        "providers": [provider],
        "prompts": ["{{ q }}"],
        "concurrency": 64,
        "defaults": {"assert": [{"type": "contains", "value": "q"}]},
        "tests": [{"id": f"q{index}", "vars": {"q": f"q{index}"}} for index in range(case_count)],
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "errorbar.yaml").write_text(json.dumps(suite))
        Path(directory, "app.py").write_text(PROGRAM)
        env = os.environ | {"OPENAI_BASE_URL": f"{url}/v1"}
        result = subprocess.run(
            [sys.executable, "-c", DRIVER], cwd=directory, env=env, capture_output=True, text=True, check=True
        )
        [run_path] = Path(directory).glob(".errorbar/runs/*.jsonl")
        lines = map(json.loads, run_path.read_text().splitlines())
        return float(result.stderr.split()[-1]), [line for line in lines if line["kind"] == "trial"]


def main() -> None:
    program = [sys.executable, "-S", "app.py"]
    with MockServer(lambda request: make_chat_response(request.prompt)) as server:
        few_s, many_s = (
            run_suite(server.url, [*program, count], 2, capture=True)[0] for count in ("1", "501")
        )
        print(f"{many_s - few_s:.2f} ms of CPU time per call")
        off_s, on_s = (run_suite(server.url, ["cat"], 1000, capture=value)[0] for value in (False, True))
        print(f"{off_s:.2f} ms per trial without calls and without the proxy, {on_s:.2f} ms with it")

        # The mock answers only when all 64 programs have a call in progress.
        barrier = threading.Barrier(64, timeout=300)
        server.handler = lambda request: (barrier.wait(), make_chat_response(request.prompt))[1]
        _, trials = run_suite(server.url, [*program, "5"], 64, capture=True)
        count = sum(call["output"] == trial["case"] for trial in trials for call in trial["trace"])
        print(f"{count} of {64 * 5} calls of 64 concurrent trials attributed correctly")


if __name__ == "__main__":
    main()
