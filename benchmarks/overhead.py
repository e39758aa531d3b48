"""Measure the overhead of CLI commands: python -m benchmarks.overhead

The workload has one prompt, a `contains` and a `regex` check, and a concurrency of 64. The cache, run file
and statistics are enabled.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.mock import start_mock_server
from benchmarks.timing import compile_errorbar, print_timing_row, time_errorbar

SUITE = """\
providers: [{{type: openai, model: mock, base_url: "{url}"}}]
prompts: ["Answer briefly: {{{{ question }}}}"]
concurrency: 64
"""
CHECKS = '[{type: contains, value: answer}, {type: regex, value: "[0-9]+"}]'


def generate_addition_questions(cases):
    return [f"What is {n} plus {n * 7 % 13}?" for n in range(cases)]


def write_cases(directory, questions):
    (directory / "cases.csv").write_text(
        "id,question\n" + "".join(f"c{n},{q}\n" for n, q in enumerate(questions))
    )


def write_suite(directory, url, questions, inline):
    if inline:
        tests = "".join(
            f"  - vars: {{question: '{question}'}}\n    assert: {CHECKS}\n" for question in questions
        )
        rest = f"tests:\n{tests}"
    else:
        write_cases(directory, questions)
        rest = f"defaults: {{assert: {CHECKS}}}\ntests: file://cases.csv\n"
    (directory / "errorbar.yaml").write_text(SUITE.format(url=url) + rest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    compile_errorbar()
    large, rounds = f"{options.cases:,} cases", options.rounds
    print("| command | wall s | CPU s | peak MB |\n|---|---|---|---|")
    with start_mock_server() as url, tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_timing_row("`--help`", rounds, directory, "--help")
        write_suite(directory, url, generate_addition_questions(options.cases), inline=False)
        time_errorbar(directory, "run")
        print_timing_row(f"`validate`, {large}", rounds, directory, "validate")
        for output_format in ("table", "json", "junit"):
            print_timing_row(
                f"`report --format {output_format}`, {large}",
                rounds,
                directory,
                "report",
                "--format",
                output_format,
            )
        print_timing_row(
            f"`diff`, {large}", rounds, directory, "diff", "latest", "latest", "--allow-inconclusive"
        )


if __name__ == "__main__":
    main()
