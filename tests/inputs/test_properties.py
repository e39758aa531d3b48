"""Property tests: valid data round-trips, and mutated input is parsed or rejected without a crash."""

import csv
import io
import json
import random

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.fuzz.mutation import mutate_value
from benchmarks.fuzz.targets import TARGETS
from errorbar.parsing import yaml_files
from errorbar.parsing.data_files import read_document, read_rows
from errorbar.suite import read_outputs


def make_deterministic_settings(max_examples):
    return settings(
        derandomize=True,
        max_examples=max_examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


TEXT = st.text(alphabet="a1 .,;:#-'\"\\{[*&\t\né\N{GRINNING FACE}", max_size=8)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@make_deterministic_settings(40)
@given(DATA, st.booleans())
def test_data_round_trips_through_json_and_yaml(tmp_path, value, flow):
    (tmp_path / "a.json").write_text(json.dumps([value], ensure_ascii=flow), encoding="utf-8-sig")
    assert read_document(tmp_path / "a.json") == [value]
    yaml_text = yaml.safe_dump([value, value], default_flow_style=flow, allow_unicode=True)
    assert yaml_files.convert_scalars_to_text(yaml_files.parse_yaml(yaml_text)) == [value, value]


@make_deterministic_settings(60)
@given(
    st.text("0179+-._eExo", min_size=1, max_size=5) | st.sampled_from(["True", "NULL", "no", "2024-01-02"])
)
def test_plain_yaml_scalar_preserves_original_text(scalar):
    value = yaml_files.convert_scalars_to_text(
        yaml_files.parse_yaml(f"[{scalar} ]" if scalar != "-" else "['-']")
    )[0]
    assert (value if isinstance(value, str) else json.dumps(value)) == scalar


def _write_rows(rows, suffix, path):
    if suffix == "xlsx":
        workbook = pytest.importorskip("openpyxl").Workbook()
        for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
            workbook.active.append(cells)
        workbook.save(path)
        return
    text = io.StringIO()
    if suffix in ("csv", "tsv"):
        writer = csv.DictWriter(text, rows[0], dialect="excel" if suffix == "csv" else "excel-tab")
        writer.writeheader()
        writer.writerows(rows)
    else:
        text.write("\n".join(map(json.dumps, rows)) if suffix == "jsonl" else yaml.safe_dump(rows))
    path.write_bytes(text.getvalue().encode("utf-8-sig"))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "yaml", "xlsx"])
@make_deterministic_settings(12)
@given(st.lists(TEXT.filter(str.strip), min_size=1, max_size=4))
def test_saved_outputs_round_trip_in_every_format(tmp_path, suffix, outputs):
    rows = [{"id": f"c{n}", "output": output} for n, output in enumerate(outputs)]
    _write_rows(rows, suffix, path := tmp_path / f"a.{suffix}")
    assert [row for _, row in read_rows(path, ["id"])] == rows
    assert [answer.response.output for (answer,) in read_outputs(path)["a"].values()] == outputs


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_parsed_or_rejected_without_crash(project, name):
    target = TARGETS[name]
    samples = target.samples()
    for sample in samples:
        target.read(sample, project.directory)

    @make_deterministic_settings(15)
    @given(st.sampled_from(samples), st.integers(0, 2**32), st.binary(max_size=3))
    def read_mutated_sample(sample, seed, noise):
        rng = random.Random(seed)
        offset = rng.randrange(len(sample))
        target.run_input(sample[:offset] + noise + sample[offset + rng.randrange(4) :], project.directory)
        target.run_input(mutate_value(sample, rng) or sample[:offset], project.directory)

    read_mutated_sample()
