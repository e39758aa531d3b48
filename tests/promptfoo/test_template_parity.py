"""Each expected text is the output of Nunjucks 3.2.4 with autoescape off."""

import re

import pytest
from support.server import MockServer

CONFIG = "promptfooconfig.yaml"
VARIABLES = {
    "text": "hello World",
    "emoji": "a😀",
    "count": 3,
    "tiny": 1e-7,
    "nothing": None,
    "empty": [],
    "words": ["a", "b"],
    "mixed": [1, True, None],
    "record": {"name": "Al", "2": 0, "1": 0},
}
SUPPORTED = [
    ("{% if empty | length %}Y{% elif count > 2 and text %}E{% else %}N{% endif %}", "E"),
    ("{% for word in words -%} {{ loop.index }}.{{ word }}{{ ',' if not loop.last }}{% endfor %}", "1.a,2.b"),
    ("{% for word in empty %}{{ word }}{% else %}none{% endfor %}", "none"),
    ("{% set name = record.name | upper %}{{ 'Hi ' ~ name }}{# comment #}", "Hi AL"),
    ("{% macro tag(word, end='!') %}<{{ word }}{{ end }}>{% endmacro %}{{ tag(words[1]) }}", "<b!>"),
    ("{{ missing | default('x') }}{{ nothing }}{{ 'a' in words }}{{ missing is defined }}", "xtruefalse"),
    ("{% for index in range(count) %}{{ index + 1 }}{% endfor %}", "123"),
    ("{{ text | replace('l', 'L') }} {{ mixed | dump }}", "heLLo WorLd [1,true,null]"),
    ("{% raw %}{{ text | dump }} {{ env.HOME }}{% endraw %}", "{{ text | dump }} {{ env.HOME }}"),
]
DIVERGENT = [
    "{% if [] %}Y{% else %}N{% endif %}",
    "{% set alias = empty %}{{ 'Y' if alias else 'N' }}",
    "{% set last = 0 %}{% for word in words %}{% set last = word %}{% endfor %}{{ last }}",
    "{{ mixed | join(',') }}",
    "{{ 1 == '1' }}",
    "{{ text.replace('l', 'L') }}",
    "{{ not count == 1 }}",
    "{{ emoji | length }}",
    "{{ words[-1] }}x",
    "{{ -7 % 3 }}",
    "{{ 2.0 }}",
    "{{ tiny }}",
    "{{ True }}x",
    "{{ 'a' ~ nothing }}",
    "{{ '\\u00e9' }}",
    "{{ record | dump }}",
    "{% for key in record %}{{ key }}{% endfor %}x",
    "{% with word = 1 %}{{ word }}{% endwith %}",
]


def make_config(prompt="{{ text }}", check=None, **keys):
    test = {
        "vars": VARIABLES,
        "options": {"disableVarExpansion": True},
        "assert": [check or {"type": "contains", "value": "hello"}],
    }
    return {"providers": ["echo"], "prompts": [prompt], "tests": [test]} | keys


@pytest.mark.parametrize(("template", "expected"), SUPPORTED)
def test_supported_template_renders_as_in_nunjucks(project, template, expected):
    project.write("expected.txt", expected)
    project.write(CONFIG, make_config(template, {"type": "equals", "value": "file://expected.txt"}))
    assert project.run().variant["passed"] == 1


@pytest.mark.parametrize("template", DIVERGENT)
def test_template_with_nunjucks_rendering_mismatch_is_rejected(project, template):
    project.write(CONFIG, make_config(template))
    assert re.search(
        "would not render|not supported|is undefined", project.run_expecting_input_error("validate")
    )


def test_rendering_mismatch_error_shows_both_outputs(project):
    project.write(CONFIG, make_config("{{ emoji | length }}"))
    assert "promptfoo gives '3', and errorbar '2'" in project.run_expecting_input_error("validate")


@pytest.mark.parametrize(
    "check",
    [
        {"type": "contains", "value": "{{ 1 == '1' }}"},
        {"type": "python", "value": "output == '{{ emoji | length }}'"},
        {"type": "contains", "value": "a", "metric": "{{ 1 == '1' }}"},
    ],
)
def test_templates_in_checks_are_verified(project, check):
    project.write(CONFIG, make_config(check=check))
    assert "would not render" in project.run_expecting_input_error("validate")


def test_filter_in_comma_separated_value_applies_before_list_is_joined(project):
    check = {"type": "contains-all", "value": "{{ words }},{{ words | length }}"}
    project.write(CONFIG, make_config("a b 2", check))
    assert project.run().variant["passed"] == 1


def test_http_template_is_verified_with_rendered_prompt(project):
    with MockServer(lambda request: {}) as server:
        settings = {"url": server.url, "method": "POST", "body": {"size": "{{ prompt | length }}"}}
        project.write(CONFIG, make_config("{{ emoji }}", providers=[{"id": "http", "config": settings}]))
        assert "would not render" in project.run_expecting_input_error("run")
        assert not server.requests


def test_translated_text_check_does_not_normalize_punctuation(project):
    project.write(CONFIG, make_config("can\u2019t", {"type": "not-contains", "value": "can't"}))
    assert project.run().variant["passed"] == 1
