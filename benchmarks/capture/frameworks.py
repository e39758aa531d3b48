"""Check captured calls, tokens and tool calls against a mock, for four frameworks that build on the SDKs.

    pip install pydantic-ai-slim openai-agents langchain-openai langchain-anthropic litellm google-genai
    PYTHONPATH=tests python benchmarks/capture/frameworks.py

The run has a network namespace with only loopback.
"""

import sys
import tempfile
from pathlib import Path

from capture.harness import LOOPBACK_ONLY, find_mismatches, run_with_mock, write_suite

MODEL_NAMES = {
    "pydantic": ("chat", "responses", "anthropic", "gemini"),
    "agents": ("chat", "responses"),
    "langchain": ("chat", "anthropic"),
    "litellm": ("chat", "anthropic", "gemini"),
}


def main():
    agents = [
        f"{framework}_{mode}-{model_name}"
        for framework, model_names in MODEL_NAMES.items()
        for model_name in model_names
        for mode in ("sync", "async", "stream")
    ]
    cases = {f"{agent}:{index}": agent for agent in agents for index in range(2)}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_suite(directory, f"{Path(__file__).resolve().with_name('framework_apps.py')}:run_agent", cases)
        run = run_with_mock(directory, "run", "--concurrency", "8", prefix=LOOPBACK_ONLY)
    mismatches = find_mismatches(run)
    for label, mismatch in mismatches.items():
        print(label, *mismatch)
    print(run.process.stdout, run.process.stderr, sep="")
    print(f"{len(agents)} agents, {len(run.trials)} trials, {len(mismatches)} mismatches")
    print("The mock counted {:,} calls, {:,} tokens in, {:,} out".format(*run.count_mock_usage()))
    return int(bool(mismatches) or len(run.trials) != len(cases))


if __name__ == "__main__":
    sys.exit(main())
