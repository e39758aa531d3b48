"""Runs each config with promptfoo and with errorbar against one loopback mock, and compares every trial.

    unshare -n sh -c 'ip link set lo up && python benchmarks/promptfoo_parity/compare.py PROMPTFOO'

PROMPTFOO is the path of its executable. It makes outbound requests even with telemetry disabled, so this
script runs it only in a network namespace that has only a loopback interface. Without root, use `unshare
-rn`.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[:1] = [str(ROOT), str(ROOT / "tests")]

from support.server import MockServer  # noqa: E402

from benchmarks.promptfoo_parity import mock, trials  # noqa: E402

DISABLED_FEATURES = ("TELEMETRY", "UPDATE", "SHARING", "REMOTE_GENERATION")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("promptfoo", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--only", nargs="+", metavar="CONFIG")
    parser.add_argument("--record", action="store_true", help="keep the agreed trials for the test suite")
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this network has more than loopback, so promptfoo will not be run. See --help.")

    agreed, failures = {}, 0
    with MockServer(mock.handle_request) as server, tempfile.TemporaryDirectory() as scratch:
        env = {"PATH": os.environ["PATH"], "HOME": scratch, "PROMPTFOO_PYTHON": sys.executable}
        env["PYTHONPATH"] = str(ROOT / "src")
        env |= {f"PROMPTFOO_DISABLE_{name}": "1" for name in DISABLED_FEATURES} | trials.build_environment(
            server.url
        )
        version = subprocess.check_output([arguments.promptfoo, "--version"], env=env, text=True).strip()
        print(f"promptfoo {version}")
        for config in trials.CONFIGS:
            if arguments.only and config.name not in arguments.only:
                continue
            directory = shutil.copytree(config, Path(scratch, config.name))
            server.requests.clear()
            run_command(
                [arguments.promptfoo, "eval", "--no-cache", "--no-table", "-o", "out.json"],
                directory,
                env,
                100,
            )
            promptfoo_results = {
                "trials": trials.read_promptfoo_trials(json.loads((directory / "out.json").read_text()))
            }
            promptfoo_results["requests"] = trials.list_requests(server)
            server.requests.clear()
            run_command([sys.executable, "-m", "errorbar", "run"], directory, env, 1, 3)
            errorbar_results = {
                "trials": trials.read_errorbar_trials(directory),
                "requests": trials.list_requests(server),
            }
            results = (
                check_deliberate_differences(promptfoo_results, errorbar_results)
                if config.name == "differences"
                else list_differences(promptfoo_results, errorbar_results)
            )
            outcomes = [trial["outcome"] for trial in errorbar_results["trials"]]
            counts = " ".join(f"{outcomes.count(name):>3} {name}" for name in ("pass", "fail", "error"))
            verdict = "DIFFER" if results else "ok"
            print(f"{config.name:<18}{counts} {len(errorbar_results['requests']):>3} requests  {verdict}")
            print("".join(f"    {line}\n" for line in results), end="")
            failures += bool(results)
            agreed[config.name] = errorbar_results
    if arguments.record and not failures:
        recorded = json.loads(trials.EXPECTED.read_text()) if arguments.only else {}
        recorded.pop("promptfoo", None)
        write_expected_results(version, dict(sorted((recorded | agreed).items())))
    return int(failures > 0)


def run_command(command, directory, env, *verdicts):
    completed = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=300)
    if completed.returncode not in (0, *verdicts):
        sys.exit(
            f"{directory.name}: {command[0]} exited with {completed.returncode}\n"
            f"{completed.stdout}{completed.stderr}"
        )


def list_differences(promptfoo_results, errorbar_results):
    lines = []
    for part in ("trials", "requests"):
        for tool, selected, other in (
            ("promptfoo", promptfoo_results, errorbar_results),
            ("errorbar", errorbar_results, promptfoo_results),
        ):
            unmatched = (row for row in selected[part] if selected[part].count(row) > other[part].count(row))
            lines += [f"only {tool}: {json.dumps(row)}" for row in unmatched]
    return lines


def check_deliberate_differences(promptfoo_results, errorbar_results):
    outcomes = [
        {trial["case"]: trial["outcome"] for trial in tool["trials"]}
        for tool in (promptfoo_results, errorbar_results)
    ]
    results = {case: (outcomes[0].get(case), outcomes[1].get(case)) for case in outcomes[0] | outcomes[1]}
    return [] if results == trials.DELIBERATE else [f"expected {trials.DELIBERATE}", f"found {results}"]


def write_expected_results(version, agreed):
    """Write the expected results with one line per trial and request, for readable diffs."""

    def format_rows(items):
        return "[" + ",".join(f"\n  {json.dumps(item, sort_keys=True)}" for item in items) + "]"

    configs = [
        f'"{name}": {{"trials": {format_rows(run["trials"])},\n "requests": {format_rows(run["requests"])}}}'
        for name, run in agreed.items()
    ]
    trials.EXPECTED.write_text(f'{{"promptfoo": "{version}",\n' + ",\n".join(configs) + "}\n")


if __name__ == "__main__":
    sys.exit(main())
