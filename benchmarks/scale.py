"""Time a run of a million trials, and a report from its run file: python -m benchmarks.scale"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.mock import get_call_count, start_mock_server
from benchmarks.overhead import write_suite
from benchmarks.peers.tools import generate_questions
from benchmarks.timing import compile_errorbar, print_timing_row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["10000x100", "100000x10"], metavar="CASESxREPEATS")
    parser.add_argument("--varied", action="store_true", help="no two answers are the same")
    options = parser.parse_args()
    compile_errorbar()
    print("| command | wall s | CPU s | peak MB |\n|---|---|---|---|")
    for shape in options.shapes:
        cases, repeats = map(int, shape.split("x"))
        size = f"{cases:,} cases × {repeats}{', no answer twice' if options.varied else ''}"
        with start_mock_server(varied=options.varied) as url, tempfile.TemporaryDirectory() as name:
            write_suite(Path(name), url, generate_questions(cases), inline=False)
            print_timing_row(f"`run`, {size}", 1, Path(name), "run", "--repeat", str(repeats))
            if (calls := get_call_count(url)) != cases * repeats:
                raise SystemExit(f"{size} made {calls:,} calls.")
            print_timing_row(f"`report`, {size}", 1, Path(name), "report")


if __name__ == "__main__":
    main()
