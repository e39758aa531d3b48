"""A file's formatting variants parse to the same result, or fail with a message that names the cause."""

import datetime
import zipfile

import pytest

from errorbar.errors import InputError
from errorbar.importers.label_table import LabelTable
from errorbar.importers.labels import build_label_set
from errorbar.parsing.data_files import read_rows
from errorbar.records.calibration import LabelOptions
from errorbar.suite import load_cases

CHECKS = {"assert": [{"type": "equals", "value": "{{ want }}"}]}


def write_suite(project, name):
    project.write_echo_suite(prompts=["{{ q }}"], tests=f"file://{name}", defaults=CHECKS)


def write_workbook(name, hidden=(), **sheets):
    workbook_file = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        sheet = workbook_file.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook_file.save(name)


def test_cases_and_outputs_load_from_xlsx(project):
    table = [[], [None, "Sums"], [None, "ID", "Q", "Want"], [None, 1, "4", 4], [], [None, 2, " a ", " a "]]
    write_workbook("cases.xlsx", ["old"], about=[["Read me"], ["Hello"]], old=table, new=table)
    write_suite(project, "cases.xlsx")
    assert project.run().code == 0
    write_workbook("answers.xlsx", all=[["id", "output"], [1, 4.0], [2, "b"]])
    project.run("--outputs", "answers.xlsx")
    assert [project.read_trials(case)[0]["outcome"] for case in "12"] == ["pass", "fail"]
    write_workbook("cases.xlsx", old=table, new=table)
    assert "several sheets: old, new. Hide or remove" in project.run_expecting_input_error()
    write_workbook("cases.xlsx", new=[*table, table[-1]])
    assert "cases.xlsx:7: the id '2' is already used at cases.xlsx:6" in project.run_expecting_input_error()


def test_xlsx_with_understated_member_size_is_rejected(project):
    with zipfile.ZipFile("c.xlsx", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/workbook.xml", " " * 10_000)
        file.getinfo("xl/workbook.xml").file_size = 10
    write_suite(project, "c.xlsx")
    assert "does not match its checksum" in project.run_expecting_input_error()


def test_xlsx_cell_values_are_converted_to_strings(project):
    cells = {"3": 3.0, "0.3": 0.1 + 0.2, "007": "007", "TRUE": True, "#N/A": "#N/A"}
    cells |= {"2024-01-31": datetime.date(2024, 1, 31), "09:30:00": datetime.time(9, 30)}
    write_workbook("c.xlsx", one=[["q"], *([cell] for cell in cells.values())])
    assert [row["q"] for _, row in read_rows(project.directory / "c.xlsx", ["q"])] == list(cells)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("c.csv", "id,q,want\na,one,1\nTotal,,1\n", "c.csv:3: this row looks like a total"),
        (
            "c.csv",
            "q,want\none,1\nExported by the helpdesk,\n",
            "c.csv:3: this row looks like a total or a footnote",
        ),
        ("c.csv", "id,q,want\n,,(kg)\na,one,1\n", "c.csv:2: this row looks like units"),
        ("c.csv", "q|want\n---|---\none|1\n", "c.csv:2: this row looks like units or a rule"),
        (
            "c.csv",
            "q\ncafé\n".encode("cp1252"),
            "c.csv:2: the file is not UTF-8 text. Save it as UTF-8, which",
        ),
        ("c.csv", "q\ncafe\n".encode("utf-16"), "c.csv:1: the file is not UTF-8"),
        ("c.csv", "q\ncafe\n".encode("utf-16-le"), "c.csv:1: the file is not UTF-8"),
        ("c.json", "", "c.json:1: the file is empty"),
        (
            "c.json",
            '```json\n[{"q": 1}]\n```',
            "c.json:1: not valid JSON: the file has a Markdown code fence",
        ),
        ("c.json", '[{"q": 1},]', "a comma before a closing bracket"),
        ("c.json", '[\n// first\n{"q": 1}]', "c.json:2: not valid JSON: JSON has no comments"),
        ("c.json", "[{'q': 1}]", "straight double quotes"),
        ("c.json", '[{"q":\xa01}]', "no-break"),
        ("c.json", '{"q": 1}\n{"q": 2}', "c.json:2: not valid JSON: a second value"),
        ("c.json", '[{"q": "NaN"},\n{"q": NaN}]', "c.json:2: not valid JSON: NaN"),
        ("c.yaml", "", "the file is empty"),
        ("c.yaml", "```yaml\n- q: 1\n```", "c.yaml:1: not valid YAML: the file has a Markdown code fence"),
        ("c.yaml", "- id: a\n\tq: 1\n", "c.yaml:2: not valid YAML: this line is indented with a tab"),
        ("c.yaml", "- id:\xa0a\n  q: 1\n", "c.yaml:1: not valid YAML: this line has a no-break space"),
    ],
)
def test_malformed_data_file_error_names_line_and_cause(project, name, content, expected_message):
    with pytest.raises(InputError) as raised:
        list(read_rows(project.write(name, content), ["id", "q"]))
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        "id,q,want\na,one,1\ntotal,two,2\n",
        "id,q,want,tags\ntax,What is the tax?,2,sums\ntotal,What is the total?,42,\n",
        "q,want\none,\n# A heading,\n",
    ],
)
def test_data_row_resembling_total_or_footnote_is_kept(project, content):
    assert len(list(read_rows(project.write("c.csv", content), ["q"]))) == 2


@pytest.mark.parametrize(
    ("last_row", "expected_message"),
    [
        ("a,NEW", "the variants 'new' and 'NEW' differ only in spelling"),
        ("a,", "some answers have the variant 'new' and some have none"),
        ("A,new", "the id 'A' is spelled 'a' in the suite"),
    ],
)
def test_inconsistently_spelled_output_id_or_variant_is_rejected(project, last_row, expected_message):
    project.write("c.csv", "id,q,want\na,1,1\n")
    write_suite(project, "c.csv")
    project.write("o.csv", f"id,variant,trial,output\na,new,0,1\n{last_row},1,2\n")
    assert expected_message in project.run_expecting_input_error("run", "--outputs", "o.csv")
    project.write("o.csv", "id,variant,trial,output\na,new,0,1\n a, new ,1,2\nb,new,0,3\n")
    project.run("--outputs", "o.csv")
    assert [trial["outcome"] for trial in project.read_trials("a")] == ["pass", "fail"]


def test_duplicate_cases_get_numeric_id_suffixes(project):
    project.write("c.csv", "q,want\n" + "a,b\n" * 3)
    write_suite(project, "c.csv")
    first, *rest = (case.id for case in load_cases(project.directory / "errorbar.yaml"))
    assert rest == [f"{first}-2", f"{first}-3"]


def load_labels(path):
    return build_label_set(LabelTable(path, LabelOptions()), LabelOptions())[0]


@pytest.mark.parametrize(
    ("cells", "lengths"), [("1,200 80", [1200, 80]), ("1.200 80", [1200, 80]), ("1.200 0.5", [1.2, 0.5])]
)
def test_thousands_separator_in_length_is_not_parsed_as_decimal_point(project, cells, lengths):
    rows = "".join(f"pass;pass;{cell}\n" for cell in cells.split())
    parsed_labels = load_labels(project.write("l.csv", f"human_label;judge_label;length\n{rows}"))
    assert [row.length for row in parsed_labels.rows] == lengths


def test_nan_is_parsed_as_missing_label(project):
    rows = [{"human_label": label, "judge_label": 1} for label in (1, float("nan"), 0)]
    assert load_labels(project.write("l.jsonl", rows)).unlabelled == 1
