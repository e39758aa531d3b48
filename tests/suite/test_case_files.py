import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errorbar.parsing.tables import read_table

ROWS = [
    {"id": "a", "question": "Say 007, please", "expected": "007", "tags": "x"},
    {"id": "b", "question": 'Say "hi"; twice', "expected": "bye", "tags": "x"},
]
CSV = 'id,question,expected,tags\na,"Say 007, please",007,x\nb,"Say ""hi""; twice",bye,x\n'


def run_case_file(project, name):
    checks = [{"type": "contains", "value": "{{ expected }}"}]
    project.write_echo_suite(prompts=["{{ question }}"], defaults={"assert": checks}, tests=f"file://{name}")
    return project.run()


def collect_case_results(project, name, content):
    project.write(name, content)
    cases = run_case_file(project, name).variant["per_case"]
    return [
        (case["id"], case["passed"], case["tags"], project.read_trials(case["id"])[0]["output"])
        for case in cases
    ]


EXPECTED = [("a", 1, ["x"], "Say 007, please"), ("b", 0, ["x"], 'Say "hi"; twice')]
STRUCTURED_ROWS = [
    {"id": row["id"], "tags": ["x"], "vars": {"question": row["question"], "expected": row["expected"]}}
    for row in ROWS
]


@pytest.mark.parametrize("name", ["cases.json", "cases.jsonl", "cases.yaml"])
@pytest.mark.parametrize("rows", [ROWS, STRUCTURED_ROWS], ids=["flat", "structured"])
def test_json_jsonl_and_yaml_load_identical_cases(project, name, rows):
    assert collect_case_results(project, name, rows) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", "\n\n") + ",,,\n",
        "Support cases\n\n" + CSV,
        "Support cases,,,\nExported,2027-01-02,,\n,,,\n" + CSV,
        CSV.replace("id,question,expected,tags", "ID,Question , EXPECTED,Tags"),
        CSV.replace("\n", ",\n"),
        CSV.replace("\nb", "\nid,question,expected,tags\nb"),
        'id;question;expected;tags\na;Say 007, please;007;x\nb;"Say ""hi""; twice";bye;x\n',
        'sep=|\nid|question|expected|tags\na|Say 007, please|007|x\nb|Say "hi"; twice|bye|x\n',
        'id\tquestion\texpected\ttags\na\tSay 007, please\t007\tx\nb\tSay "hi"; twice\tbye\tx',
        'id, question, expected, tags\na, "Say 007, please", 007, x\nb, Say "hi"; twice, bye, x\n',
        ',id,question,expected,tags\n0,a,"Say 007, please",007,x\n1,b,"Say ""hi""; twice",bye,x\n',
    ],
)
def test_csv_dialects_load_identical_cases(project, text):
    assert collect_case_results(project, "cases.csv", text.encode()) == EXPECTED


def test_case_identity_is_equal_in_yaml_and_tsv(project):
    project.write("cases.yaml", [{"id": "a", "question": "in 30", "expected": 30}])
    base = run_case_file(project, "cases.yaml").id
    project.write("cases.tsv", "id\tQuestion\texpected\na\tin 30\t30\n")
    head = run_case_file(project, "cases.tsv").id
    assert project.run_json("diff", base, head).comparison["cases"] == 1


def test_glob_loads_files_in_sorted_order(project):
    project.write("cases/2.jsonl", ROWS[1:])
    project.write("cases/1.json", ROWS[:1])
    assert [case["id"] for case in run_case_file(project, "cases/*").variant["per_case"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cases.json", [{"vars": {"q": "2+2"}, "assert": [{"type": "equals", "value": "5"}]}]),
        ("cases.jsonl", [{"q": "2+2", "assert": [{"type": "equals", "value": "5"}]}]),
        ("cases.csv", 'q,assert\n2+2,"[{""type"": ""equals"", ""value"": ""5""}]"\n'),
    ],
)
def test_checks_defined_in_case_file_are_executed(project, name, content):
    project.write(name, content)
    project.write_echo_suite(tests=f"file://{name}", defaults={"assert": [{"type": "length", "min": 1}]})
    assert project.run().variant["failed"] == 1


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        (
            "c.json",
            '[\n{"vars": {"q": "2+2"},\n "checks": [{"equals": "5"}]}]',
            "c.json:3: unknown key 'checks'",
        ),
        (
            "c.jsonl",
            '\n\n{"q": "2+2", "checks": [{"equals": "5"}]}',
            "c.jsonl:2: the var 'checks' contains checks",
        ),
        ("c.csv", 'q,want\nok,1\nbad,{"a":1,"b":2}\n', "c.csv:3: the quotes in this row do not pair"),
        ("c.csv", "q,want\nok,1\nbad,[1,2]\n", "c.csv:3: this row has 3 cells"),
        ("c.csv", 'q,want\n"two\nlines",1\nshort\n', "c.csv:4: this row has 1 cells"),
        ("c.csv", 'q,want\n"open,1\nb,2\n', "c.csv:2: the quotes in this row do not pair up"),
        ("c.csv", 'q,checks\n1,"[{""type"": ""is-json""}]"\n', "c.csv:2: the var 'checks' contains checks"),
        ("c.csv", "q,__expected\n1,contains: 2\n", "c.csv:2: the var '__expected' contains checks"),
        ("c.jsonl", '{"vars": {"q": 1, "assert": {"type": "is-json"}}}', "the var 'assert' contains checks"),
        ("c.csv", "q,q\n1,2\n", "c.csv:1: two columns are named 'q'"),
        ("c.csv", "q,,want\n1,2,3\n", "c.csv:2: column 2 has a value, and no name"),
        ("c.csv", "id,q\na,1\na,2\n", "c.csv:3: the id 'a' is already used at c.csv:2"),
        ("c.csv", "q,want\n", "contains no cases"),
        ("c.jsonl", '{"q": 1}\n{"q": \n', "c.jsonl:2: not valid JSON"),
        ("c.jsonl", '{"q": 1, "q": 2}\n', "c.jsonl:1: not valid JSON: the key 'q' is given twice"),
        ("c.jsonl", '{"q": NaN}\n', "NaN is not a JSON value"),
        ("c.jsonl", '{"q": "\\ud83d"}\n', "surrogate"),
        ("c.jsonl", '"just text"\n', "expected a mapping"),
        ("c.xlsx", "PK", "truncated or corrupt"),
        ("c.ods", "PK", "cannot tell the format"),
    ],
)
def test_invalid_case_file_error_names_location_and_cause(project, name, content, expected_message):
    project.write(name, content)
    project.write_echo_suite(
        prompts=["{{ q }}"], tests=f"file://{name}", defaults={"assert": [{"type": "length", "min": 1}]}
    )
    assert expected_message in project.run_expecting_input_error()


def test_csv_file_references_are_restricted_to_suite_directory(project):
    project.write("doc.txt", "the document")
    project.write(".env", "private")
    cells = ["file://doc.txt", "file://.env", f"file://{project.directory}/doc.txt", "file://../doc.txt"]
    project.write("c.csv", "id,q\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    project.write_echo_suite(tests="file://c.csv", defaults={"assert": [{"type": "length", "min": 1}]})
    project.run()
    assert [project.read_trials(n)[0]["output"] for n in range(4)] == ["the document", *cells[1:]]


def test_data_row_containing_column_name_is_not_detected_as_header(tmp_path):
    rows = [
        row for _, row in read_table("lang,text\nen,Hello\nid,Halo\nfr,Salut\n", tmp_path / "c.csv", {"id"})
    ]
    assert [row["lang"] for row in rows] == ["en", "id", "fr"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text(alphabet='ab ,;\t|"\né', max_size=8)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, cells, separator):
    rows = [[f"r{n}", *row] for n, row in enumerate(cells)]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [["id", "q", "want"], *rows]
    )
    parsed_rows = read_table(text.getvalue(), tmp_path_factory.getbasetemp() / "c.csv", {"id", "q"})
    assert [list(row.values()) for _, row in parsed_rows] == rows
