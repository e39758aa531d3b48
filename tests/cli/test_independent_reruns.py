"""A run is an independent repeat only if its responses were resampled."""

import pytest
from support.server import MockServer, make_chat_response


@pytest.fixture
def run_prompt(project):
    """Yield a function that runs a prompt and returns the run's id. Only the prompt "new" passes."""
    with MockServer(lambda request: make_chat_response("yes" if "new" in request.prompt else "no")) as server:

        def run_prompt(prompt, *flags):
            project.write_model_suite(server, cases=20, prompts=[prompt + " {{ q }}"])
            return project.run(*flags).id

        yield run_prompt


@pytest.mark.parametrize(
    ("first_flags", "rerun_flags", "message"),
    [((), (), "it replayed cached replies"), (("--seed", 1), ("--seed", 1, "--no-cache"), "the same seed")],
)
def test_diff_rejects_rerun_from_cache_or_with_same_seed(
    project, run_prompt, first_flags, rerun_flags, message
):
    diff = (
        "diff",
        run_prompt("old"),
        run_prompt("new", *first_flags),
        "--rerun",
        run_prompt("old", "--no-cache"),
    )
    assert message in project.run_expecting_input_error(*diff, run_prompt("new", *rerun_flags))
    assert project.run_json(*diff, run_prompt("new", "--seed", 2, "--no-cache")).comparison["receipt"][
        "reproduced"
    ]


def test_report_rejects_cached_run_as_repeat(project, run_prompt):
    first = run_prompt("new")
    assert "not an independent repeat" in project.run_expecting_input_error(
        "report", first, run_prompt("new")
    )
    assert project.run_json("report", first, run_prompt("new", "--no-cache")).variant["trials"] == 40
