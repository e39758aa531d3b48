"""Read the plugin's flags and ini keys."""

import re
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import pytest

from errorbar.errors import InputError
from errorbar.operations.run_lifecycle import select_sampling
from errorbar.pytest_plugin.hooks import PLUGIN_OPTIONS, format_flag
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.gate_options import EXPECT_FAILURE_ADVICE
from errorbar.records.git_base import parse_git_ref
from errorbar.records.run import Sampling
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.records.trial_context import Trial
from errorbar.suite.spec import BaseSpec

MIN_RECORDING_TRIALS = 10

_OPTION_TYPES = {field.name: field.type for field in msgspec.structs.fields(RunOptions)}
_OPTIONS = {option.name: option for option in PLUGIN_OPTIONS}
_CLI_FLAG_PATTERN = re.compile(rf"--({'|'.join(name.replace('_', '-') for name in _OPTIONS)})\b")


class PluginSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The plugin's settings for one session."""

    suite: str
    root: Path
    options: RunOptions
    recording: Literal["replace", "update", "deepen", "accept"] | None
    flags: frozenset[str]
    """The names of the settings that came from the command line."""

    @classmethod
    def read(cls, config: pytest.Config, *, ungated: bool = False) -> Self:
        """Read the flags and ini keys from `config`. If `ungated`, ignore a gate from the ini file."""
        values, flags = {}, set()
        for name in _OPTIONS:
            if (value := config.getoption(f"errorbar_{name}")) is not None:
                flags.add(name)
            else:
                value = config.getini(f"errorbar_{name}")
            if value not in (None, ""):
                values[name] = value
        for name in {"against", "min_pass_rate"} - flags if ungated else ():
            values.pop(name, None)
        suite = values.pop("suite", "pytest")
        if not re.fullmatch(r"\w[\w.-]*", suite):
            raise InputError(f"{format_flag('suite')}: {suite!r} cannot be part of a file's name.")
        for option in PLUGIN_OPTIONS:
            if option.negates and values.pop(option.name, None):
                values[option.negates] = False
        if recording := config.option.errorbar_record:
            if "against" in flags:
                flag = format_flag("record" if recording == "replace" else recording)
                raise InputError(f"{flag} and {format_flag('against')} cannot be combined.")
            values.pop("against", None)
            values.pop("min_pass_rate", None)
        elif (
            "against" in values and "against" not in flags and (config.rootpath / values["against"]).is_file()
        ):
            values["against"] = str(config.rootpath / values["against"])
        options = RunOptions(**{name: _convert_option_value(name, value) for name, value in values.items()})
        return cls(
            suite=suite, root=config.rootpath, options=options, recording=recording, flags=frozenset(flags)
        )

    @property
    def is_gated(self) -> bool:
        """Whether failed trials are evaluated by the gate instead of failing their tests."""
        return (
            bool(self.recording) or self.options.against is not None or self.options.min_pass_rate is not None
        )

    @property
    def git_ref(self) -> str | None:
        return parse_git_ref(self.options.against)

    @property
    def gate(self) -> GateSettings:
        return self.options.override_gate(GateSettings())

    @property
    def sampling(self) -> Sampling:
        return select_sampling(self.options, self.gate, self.options.repeat)

    def get_trial_count(self, marker_repeat: int | None) -> int:
        """Return a test's trial count. A sequential gate ignores `marker_repeat`: it needs equal counts."""
        configured_repeat = self.options.repeat or 1
        if "repeat" in self.flags or self.sampling != "fixed":
            return configured_repeat
        return max(marker_repeat or configured_repeat, MIN_RECORDING_TRIALS if self.recording else 1)

    def create_trial(self, case: str, index: int) -> Trial:
        """Return the trial `index` of `case`, with a seed if the session has one."""
        if (seed := self.options.seed) is None:
            return Trial(index, None)
        return Trial(index, int(compute_digest(encode_canonical_json([seed, case, index])), 16) >> 33)


def read_base_settings(config: pytest.Config) -> BaseSpec:
    setup = config.getini("errorbar_base_setup") or None
    return BaseSpec(
        setup=[] if setup == "none" else setup, ignored_files=config.getini("errorbar_base_ignored_files")
    )


def _convert_option_value(name: str, value: Any) -> Any:
    try:
        is_percent = isinstance(value, str) and value.endswith("%") and _OPTIONS[name].metavar == "RATE"
        return msgspec.convert(
            float(value[:-1]) / 100 if is_percent else value, _OPTION_TYPES[name], strict=False
        )
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{format_flag(name)}: invalid value {value!r}: {error}.") from None


def translate_cli_syntax(text: str) -> str:
    """Replace the CLI's flags, commands and suite keys in `text` with their pytest equivalents."""
    text = re.sub(
        r"errorbar baseline record(?: --(deepen|update))?(?: --accept| --resume)?",
        lambda match: f"pytest {format_flag(match[1] or 'record')}",
        text,
    )
    text = re.sub(r"errorbar run(?: --resume)?", "pytest", text)
    text = text.replace(EXPECT_FAILURE_ADVICE, "mark the tests xfail")
    text = text.replace("'setup: []'", "'errorbar_base_setup = none'")
    text = text.replace("'base: {setup: ...}' in the suite", "'errorbar_base_setup' in pytest's ini file")
    text = re.sub(r"(the suite's )?'base\.(setup|ignored_files)'", r"the ini key 'errorbar_base_\2'", text)
    return _CLI_FLAG_PATTERN.sub(r"--errorbar-\1", text)
