"""The local-model example against a running llama.cpp server. docs/local-models.md says how to start one."""

import os
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/local-model/errorbar.yaml"
PROMPT = "What is the capital of {{ country }}? Answer in one sentence."


@pytest.mark.skipif("LLAMA_URL" not in os.environ, reason="set LLAMA_URL to a llama.cpp server to run it")
def test_prompt_regression_is_detected_on_real_model_in_all_three_wire_formats(project):
    project.write("errorbar.yaml", EXAMPLE.read_text())
    variants = project.run("-j", 2).json["variants"]
    assert [variant["name"] for variant in variants] == ["chat", "responses", "messages"]
    for variant in variants:
        assert (variant["trials"], variant["errored"]) == (18, 0)
        assert variant["passed"] > 9
        assert variant["provider"]["output_tokens"] > 0
        assert variant["judge"]["calls"] > 0
        assert variant["models"]

    project.write("errorbar.yaml", EXAMPLE.read_text().replace(PROMPT, "Name a food from {{ country }}."))
    result = project.run("-j", 2, "--against", "latest")
    assert result.code == 1
    for comparison in result.json["comparisons"]:
        assert comparison["verdict"] == "regression"
        assert [setting["name"] for setting in comparison["changed"]] == ["prompt"]
