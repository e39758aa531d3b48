import random

from errorbar import templates

TEMPLATE_FRAGMENTS = [
    *("{{ a }}", "{{b}}", "{{\ta\n}}", "{{ é }}", "{{\u00a0a }}", "{{ true }}", "{{ n }}", "{{ lacking }}"),
    *("{{ self }}", "{{ range }}", "{{- a }}", "{{ a | upper }}", "{% raw %}", "{% endraw %}", "{#", "#}"),
    *("{", "}", "{{", "}}", "%", "#", " ", "\n", "\r\n", "text", "'", "\\"),
]
VARS = {"a": "{{ b }} <&>\r\n", "b": "", "é": "ü", "true": "no", "self": "me", "range": "far", "n": 1.5}


def render_or_describe_error(source):
    try:
        return templates.render_template(source, VARS)
    except ValueError as error:
        return ("refused", str(error))


def test_template_fast_path_matches_minijinja_output(monkeypatch):
    rng = random.Random(0)
    sources = ["".join(rng.choices(TEMPLATE_FRAGMENTS, k=rng.randint(1, 4))) for _ in range(4000)]
    assert (
        sum(
            bool(templates.is_template(source) and templates._split_simple_template(source))
            for source in sources
        )
        > 500
    )
    joined = dict(zip(sources, map(render_or_describe_error, sources), strict=True))
    monkeypatch.setattr(templates, "_split_simple_template", lambda source: None)
    assert joined == {source: render_or_describe_error(source) for source in sources}
