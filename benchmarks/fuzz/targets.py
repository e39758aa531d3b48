"""Fuzz targets: each parser with valid samples and the exceptions that it may raise."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks.fuzz import samples
from benchmarks.fuzz.samples import encode_texts, load_record_samples, load_samples
from errorbar import operations
from errorbar.checks import expression, judge_prompt, labels, number_parsing
from errorbar.checks.base import CheckError
from errorbar.checks.patterns import TimeLimitedPattern, fold_pattern
from errorbar.errors import InputError
from errorbar.importers.label_table import LabelTable
from errorbar.importers.labels import build_label_set
from errorbar.importers.traces import read_traces
from errorbar.parsing import text_values, yaml_files
from errorbar.parsing.data_files import read_document
from errorbar.parsing.location import SourceLocation
from errorbar.provider_errors import ProviderError
from errorbar.providers import PROVIDERS, http_errors
from errorbar.providers.capture import wire_formats
from errorbar.providers.http import JsonPath
from errorbar.providers.http_client import HttpResponse
from errorbar.providers.promptfoo_wrapper import parse_chat
from errorbar.providers.response_parsing import parse_response_fields
from errorbar.records.calibration import LabelOptions
from errorbar.records.exchange import Request, Response
from errorbar.records.replay import RecordedResponse
from errorbar.records.settings import RunOptions
from errorbar.records.trace import ModelCall, collect_tool_calls, compact_trace
from errorbar.store import read_details
from errorbar.store.baselines import read_baseline
from errorbar.suite import load_suite, read_outputs
from errorbar.suite.promptfoo import checks, nodes, nunjucks
from errorbar.suite.text_secrets import collect_text_secrets
from errorbar.templates import render_template

_EXTERNAL_PATH = re.compile(r"""(file://|python:|exec:|[\s"'])[/~]|\.\./""")


class FuzzTarget(NamedTuple):
    description: str
    samples: Callable[[], list[bytes]]
    read: Callable[[bytes, Path], object]
    """Takes the input and a temporary directory."""
    expected_errors: tuple[type[Exception], ...] = (InputError,)

    def run_input(self, data: bytes, directory: Path) -> None:
        try:
            self.read(data, directory)
        except self.expected_errors as error:
            # The message has to be printable.
            str(error).encode()


def _adapt_text_reader(read: Callable[[str], object]) -> Callable[[bytes, Path], object]:
    return lambda data, _: read(data.decode(errors="replace"))


def _adapt_file_reader(name: str, read: Callable[[Path], object]) -> Callable[[bytes, Path], object]:
    def read_from_file(data: bytes, directory: Path) -> object:
        (directory / name).write_bytes(data)
        return read(directory / name)

    return read_from_file


def _adapt_row_reader(read: Callable[[Path], object]) -> Callable[[bytes, Path], object]:
    return lambda data, directory: _adapt_file_reader("rows.jsonl" if data[:1] == b"{" else "rows.csv", read)(
        data, directory
    )


def _parse_yaml(text: str) -> None:
    value = yaml_files.parse_yaml(text, {})
    yaml_files.convert_scalars_to_values(value)
    if re.fullmatch(r"[\w.+-]+", text) and isinstance(value, int | float | str):
        kept = value if isinstance(value, str) else json.dumps(value)
        assert kept == text, f"{text!r} is read as {value!r}"


def _load_suite_file(path: Path, use: tuple[str, ...] = ()) -> None:
    # A suite names files, and the fuzzer must stay in its own directory.
    if not _EXTERNAL_PATH.search(repr(read_document(path))):
        load_suite(path, RunOptions(use=use))


def _load_case_file(path: Path) -> None:
    checks = {"assert": [{"type": "contains", "value": "{{ q }}"}]}
    suite = {"providers": ["openai:a"], "prompts": ["{{ q }}"], "defaults": checks, "tests": path.name}
    load_suite(path.with_name("errorbar.yaml"), RunOptions(), document=suite)


def _load_promptfoo_table(path: Path) -> None:
    config = {"providers": ["echo"], "prompts": ["{{ q }}"], "tests": f"file://{path.name}"}
    if not re.search(rb"file:|python|javascript|fn:|eval:", path.read_bytes()):
        _adapt_file_reader("promptfooconfig.yaml", _load_suite_file)(
            samples.encode_json_lines(config), path.parent
        )


def _load_labels(path: Path) -> None:
    build_label_set(LabelTable(path, LabelOptions()), LabelOptions())


def _encode_report(path: Path) -> None:
    msgspec.json.encode(operations.report_results(path))


def _read_run_file(path: Path) -> None:
    _encode_report(path)
    list(read_details(path))


def _parse_numerals(text: str) -> None:
    for numeral in number_parsing.find_numerals(text):
        number_parsing.parse_numeral(numeral)
    if re.fullmatch(r"-?[0-9]{1,99}(\.[0-9]{1,99})?", text):
        assert list(map(number_parsing.parse_numeral, number_parsing.find_numerals(text))) == [Fraction(text)]


def _parse_cell(text: str) -> None:
    value = text_values.parse_cell(text)
    assert msgspec.json.decode(msgspec.json.encode(value)) == value
    if isinstance(value, list | dict):
        assert text_values.parse_cell(repr(value)) == value


def _extract_choices(text: str) -> None:
    assert all(len(letter) == 1 for letter in labels.extract_choices(text, frozenset("ABCD")))


def _extract_json(text: str) -> None:
    results = list(text_values.find_json_candidates(text))
    assert sum(map(len, results)) <= len(text)
    with contextlib.suppress(ValueError):
        if isinstance(text_values.parse_json(text), dict | list):
            assert results == [text.strip()], f"whole JSON is found as {results}"


def _parse_verdict(text: str) -> None:
    grade = judge_prompt.parse_judge_response(Response(text), judge_prompt.parse_scored_verdict, ["[1] {"])
    assert 0.5 <= grade.score <= 1 if grade.passed else 0 <= grade.score <= 0.5


def _evaluate_json_path(text: str) -> None:
    with contextlib.suppress(LookupError):
        JsonPath(text).find({"data": [{"text": "a", "a.b": None}]})


def _create_node() -> nodes.ConfigNode:
    return nodes.ConfigNode(
        None,
        SourceLocation("the config"),
        nodes.TranslationContext(Path("promptfooconfig.yaml"), for_export=True),
    )


def _translate_nunjucks(text: str) -> None:
    variables = {"q": "a", "n": 2, "list": [1, {"a": None}]}
    assert render_template(nunjucks.escape_templates(text), {}) == text
    translated = nunjucks.translate_template(text, _create_node())
    nunjucks.verify_rendering(text, variables, _create_node())
    with contextlib.suppress(ValueError):
        render_template(translated, variables)


def _compile_patterns(text: str) -> None:
    for source in (text, checks.translate_regex(text, _create_node()), fold_pattern(text) or text):
        TimeLimitedPattern(source).find_captures("ab 12\n")


class _FakeTransport(NamedTuple):
    """A transport that returns a fixed response and sends nothing."""

    response: HttpResponse

    async def request(self, *_: object) -> HttpResponse:
        return self.response


@cache
def _create_providers() -> list[Any]:
    model = {"model": "a", "base_url": "http://127.0.0.1:9"}
    app = {
        "url": "http://127.0.0.1:9",
        "output": "output",
        "tool_calls": "trajectory",
        "retrieved": "retrieved",
    }
    kinds = [("openai", model | {"api": "chat"}), ("openai", model | {"api": "responses"})]
    kinds += [("anthropic", model), ("embeddings", model), ("http", app)]
    kinds += [("gemini", model), ("bedrock", model | {"region": "us-east-1"})]
    kinds += [("http", app | {"stream": True}), ("http", {"url": app["url"], "stream": {"end": "eof"}})]
    providers = [msgspec.convert(settings, PROVIDERS.find(kind)) for kind, settings in kinds]
    for provider in providers:
        provider.setup(Path(), {})
    return providers


async def _send_to_providers(text: str) -> None:
    request = Request(prompt="", messages=(), vars={}, embed=("a",))
    for provider in _create_providers():
        for status in (200, 429):
            provider._transport = _FakeTransport(HttpResponse(status, {}, text))
            with contextlib.suppress(ProviderError):
                # What was read has to come back from the cache.
                msgspec.json.decode(msgspec.json.encode(await provider.send(request, b"")), type=Response)


def _parse_response(text: str) -> None:
    asyncio.run(_send_to_providers(text))
    wait = http_errors.parse_retry_after({"retry-after": text})
    assert wait is None or wait >= 0
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := msgspec.json.decode(text), dict):
            parse_response_fields(fields)


_APP_STREAM = 'event: token\ndata: {"output":"a","trajectory":[{"name":"f"}]}\n\n: ping\ndata: [DONE]\n\n'
_MODEL_PATHS = (
    *("/chat/completions", "/responses", "/messages", "/embeddings"),
    *("/m:generateContent", "/model/m/converse", "/model/m/invoke"),
)
_CAPTURED_BODIES = (
    '{"model":"m","input":[{"type":"function_call_output","call_id":"1","output":"a"}],"system":"s",'
    '"messages":[{"role":"user","content":[{"type":"tool_use","id":"1","name":"f","input":{}},'
    '{"toolResult":{"toolUseId":"1","content":[{"text":"a"}]}}]}],'
    '"contents":[{"role":"model","parts":[{"functionCall":{"name":"f"}},{"functionResponse":{"name":"f"}}]}]}',
    'data: {"type":"content_block_delta","index":0,"delta":{"text":"a"},"usage":{"prompt_tokens":1},'
    '"choices":[{"delta":{"tool_calls":[{"index":0,"id":"1","function":{"name":"f"}}]}}],'
    '"candidates":[{"content":{"parts":[{"text":"a"}]},"finishReason":"STOP"}]}\n\n',
    '\0\0\0\x2d\0\0\0\x17\0\0\0\0\x0b:event-type\x07\0\x08metadata{"a":1}\0\0\0',
)


def _parse_captured_call(data: bytes, _: Path) -> None:
    """Parse `data` as the request and the response of each API. The trace must be storable and readable."""
    for path in _MODEL_PATHS:
        calls = [wire_formats.parse_request(path, body) for body in (data, _CAPTURED_BODIES[0].encode())]
        for headers in ({}, {"content-type": "application/vnd.amazon.eventstream"}):
            response = RecordedResponse(200, headers, data, 0)
            trace = [wire_formats.parse_response(call, response)[0] for call in calls if call]
            collect_tool_calls(trace)
            msgspec.json.decode(msgspec.json.encode(compact_trace(trace)), type=list[ModelCall])


def _create_row_samples() -> list[bytes]:
    head = "id,q,output,trial,human_label,judge_label,length\n"
    body = 'a,"one, ""two""",x,0,pass,fail,"1,200"\nb,two,y,0,no,no,3\n'
    return load_record_samples("rows") + encode_texts(
        head + body, f"sep=;\nTitle\n\n{(head + body).replace(',', ';')}"
    )


_YAML = (
    "a: &a {b: [007, 1.10, True, ~, '1']}\nc:\n  <<: *a\n  d: |\n    text\ne: !!str 1\n",
    "1.5e3",
    "0x1F",
)
_TABLES = (
    "Title\n\nsystem,case,trial,passed,latency,tags\nx,a,0,yes,5 ms,t\ny,a,0,error,1.5s,[]\nTotal,,,1,,\n",
    "case,old,new\na,50%,0.25\nb,100%,1\n",
    "case,passes,trials\na,3,5\nb,0,5\n",
    "case,trial_1,trial_2\na,1,0\nb,1,1\n",
)
_JUNIT = (
    '<testsuites><testsuite name="s" tests="3"><testcase classname="c" name="t[x-1-2]" time="0.5"/>'
    '<testcase name="t[x-2-2]"><failure message="m"/></testcase><testcase name="u"><skipped/></testcase>'
    "</testsuite></testsuites>"
)
_EXPECTED = (
    'q,__expected1,__expected2,__threshold,__metadata:tags[]\na,contains: a,levenshtein(2):b,0.5,"t,u"\n'
)
_NUMBERS = (
    "-1,234.5 and 1 1/2, $3 million",
    r"\frac{1}{2} 2½ 1e-3 10^{3} 1{,}000 H2O",
    "0.25",
    r"7 450 \sqrt{13} 3 \times 10^4 6万",
)
_CELLS = (
    "['a' 'b']",
    "{'a': (1, None), 2: [np.int64(3)]}",
    "array([1.5], dtype=object)",
    '{"a": true}',
    "17",
)
_CHOICES = (r"So $\boxed{\text{(C)}}$.", "A) no\nAnswer: C or D\nWait, B")
_COMPARISONS = ("json.a <= vars.b and (vars['c'] not in [1, 'x)'])",)
_IN_PROSE = ('See [a link]: ```json\n{"a": ["}\\""]}\n```\n\nDone {b: 1', '[1, -2e3, true, {"a": null}]')
_VERDICTS = ('{"reason": "r", "verdict": "pass", "score": 0.75}', '```json\n{"pass": false}\n```')
_PATHS = ("data[0].text", "$.data[-1]['a.b']")
_TEMPLATES = (
    "{{ q | upper }} {{ list | dump }} {# c #}",
    "{% raw %}{{ a }}{% endraw %}{% if n > 1 %}b{% endif %}",
)
_PATTERNS = (r"^(?:\w+|[^\d\]]){1,3}\b(a)?$", r"(?<n>[^]\u0041[a])\s*?")

TARGETS = {
    "yaml": FuzzTarget(
        "YAML, and the typing of its scalars",
        partial(encode_texts, *_YAML),
        _adapt_text_reader(_parse_yaml),
        (yaml_files.YamlError,),
    ),
    "suites": FuzzTarget(
        "suite files, with their checks",
        partial(load_samples, "suites"),
        _adapt_file_reader("errorbar.yaml", _load_suite_file),
    ),
    "traces": FuzzTarget(
        "OpenTelemetry traces, and the secrets in their text",
        partial(load_record_samples, "traces"),
        _adapt_file_reader("traces.jsonl", lambda path: collect_text_secrets(read_traces([path]).traces)),
    ),
    "golden": FuzzTarget(
        "golden datasets",
        partial(load_samples, "golden"),
        _adapt_file_reader("golden.json", partial(_load_suite_file, use=("openai:a",))),
    ),
    "cases": FuzzTarget(
        "case files: tables and JSON Lines", _create_row_samples, _adapt_row_reader(_load_case_file)
    ),
    "outputs": FuzzTarget("saved answers", _create_row_samples, _adapt_row_reader(read_outputs)),
    "labels": FuzzTarget("label files", _create_row_samples, _adapt_row_reader(_load_labels)),
    "baselines": FuzzTarget(
        "baseline files",
        samples.create_baseline_samples,
        _adapt_file_reader("a.baseline.json", read_baseline),
    ),
    "runs": FuzzTarget(
        "run files, through to a report",
        samples.create_run_file_samples,
        _adapt_file_reader("run.jsonl", _read_run_file),
    ),
    "importers": FuzzTarget(
        "other tools' JSON, through to a report",
        partial(load_samples, "results"),
        _adapt_file_reader("r.json", _encode_report),
    ),
    "tables": FuzzTarget(
        "tables of results", partial(encode_texts, *_TABLES), _adapt_file_reader("r.csv", _encode_report)
    ),
    "junit": FuzzTarget(
        "JUnit XML", partial(encode_texts, _JUNIT), _adapt_file_reader("r.xml", _encode_report)
    ),
    "archives": FuzzTarget(
        "Inspect archives and workbooks",
        samples.create_archive_samples,
        _adapt_file_reader("r.zip", _encode_report),
    ),
    "promptfoo": FuzzTarget(
        "promptfoo configs",
        partial(load_samples, "promptfoo"),
        _adapt_file_reader("promptfooconfig.yaml", _load_suite_file),
    ),
    "expected": FuzzTarget(
        "promptfoo's CSV tests",
        partial(encode_texts, _EXPECTED),
        _adapt_file_reader("t.csv", _load_promptfoo_table),
    ),
    "nunjucks": FuzzTarget(
        "Nunjucks translation",
        partial(encode_texts, *_TEMPLATES),
        _adapt_text_reader(_translate_nunjucks),
        (nodes.TranslationError,),
    ),
    "chat": FuzzTarget(
        "a rendered promptfoo chat",
        partial(encode_texts, '[{"role": "user", "content": "a"}]', "- role: user\n  content: a"),
        _adapt_text_reader(parse_chat),
        (ValueError,),
    ),
    "patterns": FuzzTarget(
        "patterns, and their translation from JavaScript",
        partial(encode_texts, *_PATTERNS),
        _adapt_text_reader(_compile_patterns),
        (nodes.TranslationError, ValueError, CheckError),
    ),
    "numerals": FuzzTarget(
        "numbers in an answer", partial(encode_texts, *_NUMBERS), _adapt_text_reader(_parse_numerals), ()
    ),
    "cells": FuzzTarget(
        "data in table cells", partial(encode_texts, *_CELLS), _adapt_text_reader(_parse_cell), ()
    ),
    "choices": FuzzTarget(
        "multiple-choice answers", partial(encode_texts, *_CHOICES), _adapt_text_reader(_extract_choices), ()
    ),
    "comparisons": FuzzTarget(
        "comparisons in expressions",
        partial(encode_texts, *_COMPARISONS),
        _adapt_text_reader(expression.insert_casts),
        (),
    ),
    "json-in-text": FuzzTarget(
        "JSON in an answer", partial(encode_texts, *_IN_PROSE), _adapt_text_reader(_extract_json), ()
    ),
    "verdicts": FuzzTarget(
        "a judge's responses",
        partial(encode_texts, *_VERDICTS),
        _adapt_text_reader(_parse_verdict),
        (CheckError,),
    ),
    "json-paths": FuzzTarget(
        "paths into a response",
        partial(encode_texts, *_PATHS),
        _adapt_text_reader(_evaluate_json_path),
        (ValueError,),
    ),
    "captured-calls": FuzzTarget(
        "an app's model requests, responses and event streams",
        lambda: load_samples("replies") + encode_texts(*_CAPTURED_BODIES),
        _parse_captured_call,
        (),
    ),
    "replies": FuzzTarget(
        "providers' responses and errors",
        lambda: load_samples("replies") + encode_texts("Wed, 21 Oct 2026 07:28:00 GMT", _APP_STREAM),
        _adapt_text_reader(_parse_response),
        (),
    ),
}
