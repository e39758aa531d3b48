import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    make_request,
)

from errorbar.records.exchange import Response, Usage


@pytest.fixture
def load_bot(tmp_path):
    def load_provider(body):
        imports = "import sys\nfrom errorbar.records.exchange import Response, Usage\n"
        (tmp_path / "bot.py").write_text(f"{imports}def answer(request):\n    {body}\n")
        return build_provider("python", tmp_path, function="bot.py:answer")

    return load_provider


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("request.prompt", Response("hi")),
        ("''", Response("")),
        ("'null'", Response("null")),
        ("0", Response("0")),
        ("False", Response("false")),
        ("[]", Response("[]")),
        ("{'ok': False}", Response('{"ok":false}')),
        ("{'model': 'T'}", Response('{"model":"T"}')),
        ("{'output': 'a', 'sources': []}", Response("a", metadata={"sources": []})),
        ("{'output': 'a'}", Response("a")),
        ("{'output': 0, 'usage': {'input_tokens': 1}}", Response("0", usage=Usage(input_tokens=1))),
        ("Response('a', usage=Usage(input_tokens=1))", Response("a", usage=Usage(input_tokens=1))),
        (r"'a\ud800'", Response("a?")),
        (r"Response('a\ud800', reasoning='b\ud800')", Response("a?", "b?")),
    ],
)
def test_return_value_is_converted_to_response(load_bot, value, expected):
    assert call_provider(load_bot(f"return {value}")) == expected


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("pass", "Is a `return` missing?"),
        ("return object()", "neither text nor JSON"),
        ("yield 'a'", "neither text nor JSON"),
        (r"return ['\ud800']", "neither text nor JSON"),
        ("return b'a'", "bytes"),
        ("return float('nan')", "nan"),
        ("return Response(None)", "null"),
        ("return Response('a', usage=Usage(input_tokens='many'))", "input_tokens"),
        ("return {'output': 'a', 'stop': 'done'}", "stop"),
        ("raise KeyError('city')", "KeyError: 'city' (bot.py:4)"),
        (r"raise OSError('\ud800')", "OSError"),
        ("sys.exit(0)", "SystemExit"),
    ],
)
def test_exception_or_invalid_return_value_is_a_crash(load_bot, body, expected_message):
    error = capture_provider_error(call_provider, load_bot(body))
    assert (error.fault, error.retry) == ("crash", False)
    assert expected_message in str(error)


def test_mutating_vars_does_not_affect_original_request(load_bot):
    request = make_request(vars={"basket": ["tea"]})
    assert call_provider(load_bot("return request.vars['basket'].pop()"), request).output == "tea"
    assert request.vars == {"basket": ["tea"]}


def test_cache_key_includes_vars_and_source(load_bot):
    provider = load_bot("return 1")
    assert get_cache_key(provider, make_request(vars={"city": "Oslo"})) != get_cache_key(
        provider, make_request(vars={"city": "Lima"})
    )
    assert get_cache_key(provider, make_request(vars={"a": 1, "b": 2})) == get_cache_key(
        provider, make_request(vars={"b": 2, "a": 1})
    )
    assert get_cache_key(provider) != get_cache_key(load_bot("return 2"))
