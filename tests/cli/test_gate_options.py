"""The table of gate options agrees with the static types and with every interface."""

import re
from typing import get_type_hints

import msgspec
import pytest

from errorbar.cli import cli
from errorbar.library import options as library_options
from errorbar.records.gate_options import GATE_OPTIONS, select_gate_options
from errorbar.records.settings import GateSettings, RunOptions

_PYTHON_TYPES = {"rate": float, "ratio": float, "count": int, "reference": str, "boolean": bool}


def test_table_lists_every_gate_field():
    names = {option.name for option in GATE_OPTIONS}
    assert names == {*GateSettings.__struct_fields__, "against", "target_delta"}


@pytest.mark.parametrize("option", GATE_OPTIONS, ids=lambda option: option.name)
def test_option_type_and_default_match_static_declarations(option):
    expected_type = _PYTHON_TYPES[option.value_type]
    assert get_type_hints(RunOptions)[option.name] == expected_type | None
    keyword_type = library_options.RunReference if option.value_type == "reference" else expected_type
    assert get_type_hints(library_options.RunKeywords)[option.name] == keyword_type | None
    assert option.enabled_by_default == (msgspec.structs.asdict(GateSettings()).get(option.name) is True)


def test_static_keywords_match_accepted_keywords():
    report_names = {option.name for option in select_gate_options("comparison", "report")}
    assert set(get_type_hints(library_options.GateKeywords)) == report_names
    assert set(get_type_hints(library_options.PlanKeywords)) == set(library_options.PLAN_KEYWORDS)
    assert set(get_type_hints(library_options.ReadKeywords)) == set(library_options.READ_KEYWORDS)
    assert set(get_type_hints(library_options.RunKeywords)) == set(library_options.RUN_KEYWORDS)


def test_run_help_lists_each_option_once_with_common_options_first(project):
    help_text = project.run_cli("run", "--help").out
    flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text, re.MULTILINE)
    options = cli.commands["run"].params[1:]
    expected = [next(flag for flag in option.opts if flag.startswith("--")) for option in options]
    assert sorted(flags) == sorted([*expected, "--help"])
    assert flags[:2] == ["--against", "--repeat"]
    assert help_text.partition("Other:")[2].count(" --") == 1
