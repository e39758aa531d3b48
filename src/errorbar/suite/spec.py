"""The keys of a suite file. The editor schema derives from these classes."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, field

from errorbar.parsing.conversion import RawValue
from errorbar.records.exchange import Message
from errorbar.records.ledger import Split
from errorbar.records.settings import Concurrency, GateSettings, PositiveFloat, Repeat, TargetDelta

NonEmptyString = Annotated[str, Meta(min_length=1)]


class CaseDefaults(Struct, kw_only=True, forbid_unknown_fields=True):
    """Default settings for every case. A case overrides them, and adds its checks and tags."""

    vars: dict[str, RawValue] = {}
    checks: list[RawValue] = field(name="assert", default_factory=list)
    tags: list[str] | str = []
    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    cluster: str | None = None
    split: str | None = None
    must_pass: str | None = None
    allow_truncation: bool | None = None


class TurnSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """The next user message, with checks on the response."""

    user: NonEmptyString
    checks: list[RawValue] = field(name="assert", default_factory=list)


class CaseSpec(CaseDefaults, kw_only=True):
    """One input with its checks."""

    id: str | None = None
    description: str | None = None
    turns: list[TurnSpec] = []
    tool_results: dict[str, RawValue] = {}
    expect_failure: bool = False
    literal: bool = False
    """Whether `vars` and the turns' messages are plain text, with no `file://` reference or template."""


class PromptSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """A prompt with a name: one text, or the messages of a chat."""

    id: NonEmptyString | None = None
    text: str | None = None
    messages: list[Message] | None = None


class ToolSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """A tool that models may call, with a fixed result or a Python function that computes it."""

    name: NonEmptyString
    description: str = ""
    parameters: dict[str, Any] = {}
    result: RawValue = UNSET
    function: str | None = None


class BaseSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How `--against git:REF` prepares its checkout of the merge base."""

    setup: str | list[str] | None = None
    """A command that installs dependencies or builds the app, run in the base's suite directory."""
    setup_timeout_s: PositiveFloat = 1800
    ignored_files: list[str] | None = None
    """Glob patterns of the ignored files to copy. By default, all but source code, logs and caches."""
    independent_files: list[str] = []
    """Glob patterns of the ignored files that are not built from tracked files."""
    trace: bool = True
    """Whether to trace the files that the base opens on Linux. A traced process cannot gain privileges."""
    replay: bool = True
    """Whether the head gets the base's model responses for as long as its requests are the same."""


class SuiteSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """An errorbar suite: every provider is run with every prompt on every case."""

    suite: NonEmptyString | None = None
    description: str | None = None
    providers: list[RawValue] = []
    prompts: list[str | PromptSpec] | str = []
    grader: RawValue = None
    embedder: RawValue = None
    tools: list[ToolSpec] = []
    max_tool_rounds: Annotated[int, Meta(ge=1, le=1000)] = 10
    defaults: CaseDefaults = field(default_factory=CaseDefaults)
    tests: RawValue = None
    splits: dict[str, Split] = {}
    repeat: Repeat | None = None
    seed: int | None = None
    concurrency: Concurrency = 8
    requests_per_minute: PositiveFloat | None = None
    max_cost: PositiveFloat | None = None
    cache: bool = True
    """If false, a run with no cache flag runs as with `--no-cache`."""
    target_delta: TargetDelta = 0.05
    gate: GateSettings = GateSettings()
    base: BaseSpec = BaseSpec()
