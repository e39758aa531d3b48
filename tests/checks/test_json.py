import json
import time

import pytest

PERSON_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
PERSON_JSON = '{"name": "Ann"}'


@pytest.mark.parametrize("text", ["{}", " [1, 2]\n", "0", "null", "false", '"text"'])
def test_is_json_accepts_any_top_level_value(text, make_assertion, grade_output):
    assert grade_output(text, make_assertion("is-json")).outcome == "pass"


@pytest.mark.parametrize(
    "text", ["NaN", "[-Infinity]", "{'a': 1}", "[1,]", "{} {}", "```json\n{}\n```", '{"a": 1, "a": 2}']
)
def test_is_json_rejects_nonstandard_json(text, make_assertion, grade_output):
    assert grade_output(text, make_assertion("is-json")).outcome == "fail"


@pytest.mark.parametrize(
    ("value", "text", "reason"),
    [
        ({"a": 1, "b": [None, False]}, '{"b": [null, false], "a": 1.0}', ""),
        ([], "[ ]", ""),
        (["caf\u00e9"], '["cafe\\u0301"]', ""),
        ({"a": True}, '{"a": 1}', "expected true at $.a, found 1"),
        ([[0]], "[[false]]", "expected 0 at $[0][0], found false"),
        (["1"], "[1]", 'expected "1" at $[0], found 1'),
        ([1, 2], "[2, 1]", "expected 1 at $[0], found 2"),
        ([1, 1], "[1]", "expected [1, 1] at $, found [1]"),
        ({"a": None}, "{}", "expected the key 'a' at $"),
        ({}, '{"a": 1}', "expected no key 'a' at $"),
    ],
)
def test_list_or_mapping_is_compared_as_json(value, text, reason, make_assertion, grade_output):
    assert grade_output(text, make_assertion("equals", value=value)).reason == reason


@pytest.mark.parametrize("key", ["schema", "value"])
@pytest.mark.parametrize("schema", [PERSON_SCHEMA, json.dumps(PERSON_SCHEMA), "file://person.json"])
def test_schema_is_inline_or_in_a_file(key, schema, make_assertion, grade_output, tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON_SCHEMA), encoding="utf-8-sig")
    check = make_assertion("is-json", **{key: schema})
    assert grade_output(PERSON_JSON, check).outcome == "pass"
    assert (
        grade_output('{"name": 1}', check).reason
        == "the JSON breaks the schema at $.name: 1 is not of type 'string'"
    )


@pytest.mark.parametrize(
    ("name", "valid_value", "invalid_value"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00Z", "2024-02-29T10:00:00"),
        ("time", "10:00:00+01:00", "noon"),
        ("email", "a@example.com", "unknown"),
        ("uri", "https://example.com/a", "see: the docs"),
    ],
)
def test_schema_formats_are_enforced_on_strings(
    name, valid_value, invalid_value, make_assertion, grade_output
):
    check = make_assertion("is-json", schema={"format": name})
    assert [grade_output(json.dumps(value), check).outcome for value in (valid_value, invalid_value, 3)] == [
        "pass",
        "fail",
        "pass",
    ]


def test_schema_digest_ignores_formatting_but_not_content(make_assertion, tmp_path):
    def resolve_schema(text):
        (tmp_path / "s.json").write_text(text)
        return make_assertion("is-json", schema="file://s.json").check.resolved()

    original = resolve_schema(json.dumps(PERSON_SCHEMA))
    assert resolve_schema(json.dumps(PERSON_SCHEMA, indent=2, sort_keys=True)) == original
    assert resolve_schema(json.dumps(PERSON_SCHEMA | {"required": []})) != original


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"p": PERSON_SCHEMA}, "$ref": "#/$defs/p"},
        {"$defs": {"p": PERSON_SCHEMA | {"$anchor": "p"}}, "$ref": "#p"},
        {"$id": "urn:root", "$defs": {"p": PERSON_SCHEMA | {"$id": "urn:p"}}, "$ref": "urn:p"},
        PERSON_SCHEMA
        | {"additionalProperties": {"$ref": "#"}, "examples": [{"$ref": "data, not a reference"}]},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{}], **PERSON_SCHEMA},
    ],
)
def test_schema_supports_internal_references_and_older_drafts(schema, make_assertion, grade_output):
    assert grade_output(PERSON_JSON, make_assertion("is-json", schema=schema)).outcome == "pass"
    assert grade_output("{}", make_assertion("is-json", schema=schema)).outcome == "fail"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strnig"}, "not valid"),
        ({"pattern": "("}, "not valid"),
        ({"name": "Ann"}, "no keyword"),
        ({}, "no keyword"),
        ("person.json", "not JSON"),
        ("[]", "JSON object"),
        ("file://absent.json", "cannot read"),
        ({"$schema": "urn:mine", "type": "object"}, "no known draft"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "cannot resolve"),
        ({"$ref": "other.json"}, "cannot resolve"),
        ({"$ref": "#/parts/a", "parts": {"a": {"$ref": "#/parts/b"}}}, "cannot resolve"),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": 1}}}, "not valid"),
    ],
)
def test_invalid_schema_is_rejected_at_setup(schema, message, make_assertion):
    with pytest.raises(ValueError, match=message):
        make_assertion("is-json", schema=schema)


def test_reference_to_a_url_is_not_fetched(make_assertion, tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON_SCHEMA))
    with pytest.raises(ValueError, match="cannot resolve"):
        make_assertion("is-json", schema={"$ref": (tmp_path / "person.json").as_uri()})


def test_setting_both_schema_and_value_is_rejected(make_assertion):
    with pytest.raises(ValueError, match="only one"):
        make_assertion("is-json", schema=PERSON_SCHEMA, value=PERSON_SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        f"Here it is: {PERSON_JSON}. Enjoy!",
        f"```json\n{PERSON_JSON}\n```",
        f'First {{"other": 1}}, see [1], then {PERSON_JSON}',
        f"[note: {PERSON_JSON}]",
        f'For x in [0, 5), a {{ and a 5" nail: {PERSON_JSON}',
        f'```\n{{"name": \n```\nAgain: {PERSON_JSON}',
        f'{{"name": [\n\nSorry, again: {PERSON_JSON}',
        r'Odd: {"name": "} ] \" ``` {"}',
    ],
)
def test_contains_json_extracts_json_from_surrounding_text(text, make_assertion, grade_output):
    assert grade_output(text, make_assertion("contains-json", schema=PERSON_SCHEMA)).outcome == "pass"


@pytest.mark.parametrize(
    "text",
    [
        f'{{"inner": {PERSON_JSON}}}',
        f"[{PERSON_JSON}]",
        f"[1, {PERSON_JSON}]",
        f'{{"people": [{PERSON_JSON}, {{"na',
        f'{{"a": NaN, "inner": {PERSON_JSON}}}',
        f'{{"a": oops, "inner": {PERSON_JSON}',
        f"{{'inner': {PERSON_JSON}}}",
        f"{{inner: {PERSON_JSON}}}",
        f'{{ // note\n"inner": {PERSON_JSON}}}',
        f'{{"text": "one\n\nTwo", "inner": {PERSON_JSON}}}',
    ],
)
def test_contains_json_ignores_nested_fragments(text, make_assertion, grade_output):
    assert grade_output(text, make_assertion("contains-json", schema=PERSON_SCHEMA)).outcome == "fail"


@pytest.mark.parametrize("text", ["42", 'a "quote"', "[a link](x)", "{name}", '{"a": [1, 2], "b'])
def test_contains_json_fails_on_prose_and_truncated_json(text, make_assertion, grade_output):
    assert grade_output(text, make_assertion("contains-json")).outcome == "fail"


@pytest.mark.parametrize("fragment", ["[", "{", '{"a":', '["', "[1,", "[1 ", "[]", '{"a"}', "[ ", '{"\\'])
def test_contains_json_scans_repeated_brackets_in_linear_time(fragment, make_assertion, grade_output):
    check = make_assertion("contains-json", schema=PERSON_SCHEMA)
    started = time.process_time()
    assert grade_output(fragment * 30_000, check).outcome == "fail"
    assert time.process_time() - started < 1
