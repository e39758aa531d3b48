import pytest
from providers.harness import get_response
from support.server import make_chat_response


@pytest.mark.parametrize(
    "mock_response",
    [
        make_chat_response("Paris", reasoning="maybe Rome"),
        make_chat_response("Paris", reasoning_content="maybe Rome"),
        make_chat_response(
            "Paris", reasoning_details=[{"text": "maybe Rome"}, {"type": "reasoning.encrypted"}]
        ),
        make_chat_response("\n<think>\nmaybe Rome\n</think>\n\nParis"),
        make_chat_response("<think> maybe Rome </think> Paris"),
        make_chat_response("<think>maybe Rome</think>Paris", reasoning_content="maybe Rome"),
        make_chat_response("maybe Rome\n</think>\n\nParis"),
        make_chat_response("maybe Rome</think>Paris"),
    ],
)
def test_reasoning_is_separated_from_output(mock_response):
    response = get_response("openai", mock_response)
    assert (response.output, response.reasoning) == ("Paris", "maybe Rome")


@pytest.mark.parametrize(
    "mock_response",
    [
        make_chat_response("<think>maybe Rome"),
        make_chat_response("<think> maybe Rome", finish_reason="length"),
        make_chat_response("maybe Rome\n</think>", finish_reason="length"),
        make_chat_response(None, reasoning="maybe Rome"),
    ],
)
def test_reasoning_only_response_has_empty_output(mock_response):
    response = get_response("openai", mock_response)
    assert (response.output, response.reasoning) == ("", "maybe Rome")


@pytest.mark.parametrize(
    "text",
    [
        "Models wrap thoughts in <think> and </think> tags.",
        "For example:\n<think>\nhm\n</think>\nParis",
        "Close it with </think> and go on.",
        "The tag is </think>\n\nIt ends the block.",
        "Close it with `</think>`.",
        "Write this:\n</think>\nThen answer.",
        "Like so\n```\n</think>\n```",
        "</think> closes the block.",
        "<think> is the opening tag.",
        "</think>",
    ],
)
def test_output_that_mentions_think_tags_is_unchanged(text):
    response = get_response("openai", make_chat_response(text))
    assert (response.output, response.reasoning) == (text, None)


def test_split_thinking_can_be_disabled():
    assert (
        get_response("openai", make_chat_response("<think>a</think>b"), split_thinking=False).output
        == "<think>a</think>b"
    )
