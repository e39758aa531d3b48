"""The data model of a loaded and validated suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.checks import Assertion, Judge, Rule
from errorbar.parsing.location import SourceLocation
from errorbar.providers import Provider
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Message, Request, Response, TurnMetrics, Usage
from errorbar.records.ledger import Split
from errorbar.records.run import VariantInfo
from errorbar.records.settings import GateSettings
from errorbar.records.trace import ModelCall
from errorbar.suite.prompts import PromptTemplate
from errorbar.suite.secrets import SecretRegistry
from errorbar.suite.tools import ToolRegistry


class ConversationTurn(Struct, frozen=True):
    """A rendered user message of a multi-turn case, with the assertions on its response."""

    user: str
    assertions: tuple[Assertion, ...]


class Case(Struct, frozen=True, kw_only=True):
    """A validated test case: its vars, assertions and fingerprints."""

    id: str
    vars: dict[str, Any]
    tags: tuple[str, ...]
    assertions: tuple[Assertion, ...]
    threshold: float | None
    inputs_digest: str
    """A digest of the vars."""
    fingerprint: str
    location: SourceLocation
    turns: tuple[ConversationTurn, ...] = ()
    tool_results: dict[str, Any] = {}
    expect_failure: bool = False
    must_pass: tuple[int, int] | None = None
    cluster: str | None = None
    split: Split | None = None
    """`None` only in a suite with no splits."""
    template_fingerprint: str | None = None
    var_digests: dict[str, str] | None = None
    allow_truncation: bool = False
    check_identities: Sequence[str] = ()
    """The canonical settings of each check, as `fingerprint` uses them."""

    @property
    def all_assertions(self) -> tuple[Assertion, ...]:
        return (
            sum((turn.assertions for turn in self.turns), self.assertions) if self.turns else self.assertions
        )

    @property
    def judges(self) -> list[Judge]:
        return [assertion.check for assertion in self.all_assertions if isinstance(assertion.check, Judge)]

    @property
    def is_slow_to_grade(self) -> bool:
        return not all(
            isinstance(assertion.check, Rule) and not assertion.transforms
            for assertion in self.all_assertions
        )

    def derive_seed(self, run_seed: int | None, trial: int) -> int | None:
        """Derive a seed from `run_seed`, `trial` and the inputs, independent of the id and variant."""
        if run_seed is None:
            return None
        # 31 bits, since some servers read a seed as a signed 32-bit number.
        return int(compute_digest(encode_canonical_json([run_seed, self.inputs_digest, trial])), 16) >> 33


class ConfiguredSystem(Struct, frozen=True, kw_only=True):
    """A provider instance, with the configuration that a run records for it."""

    id: str
    provider: Provider
    config: dict[str, Any]
    harness: dict[str, Any]
    location: SourceLocation

    @property
    def cacheable(self) -> bool:
        return (
            self.provider.is_model or self.provider.version is not None
        ) and not self.provider.side_effects


class SavedAnswer(Struct, frozen=True, kw_only=True):
    """An answer produced before the run, or the reason that there is no response."""

    response: Response | None
    reason: str = ""
    failed: bool = False
    """If `response` is `None`, whether the trial is a failure instead of an error."""
    system_error: bool = False
    """If `response` is `None`, whether the system under test caused the error."""
    failed_attempts: int = 0
    """The failed attempt count of the trial that first produced a stored or cached answer."""
    messages: tuple[Message, ...] | None = None
    latency_ms: float | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    turns: tuple[TurnMetrics, ...] = ()
    replayed: bool = False
    trace: tuple[ModelCall, ...] = ()
    """The captured calls of the attempt that produced `response`."""
    traceback: str | None = None


SavedAnswers = Mapping[str, Mapping[str, Sequence[SavedAnswer]]]
"""Answers by variant name and case id, in trial order."""


class Variant(Struct, frozen=True, kw_only=True):
    """A prompt paired with a source of answers: a system to call, or saved answers by case id."""

    info: VariantInfo
    prompt: PromptTemplate
    tool_registry: ToolRegistry
    source: ConfiguredSystem | Mapping[str, Sequence[SavedAnswer]]

    @property
    def name(self) -> str:
        return self.info.name

    def get_follow_up_turns(self, case: Case) -> Sequence[ConversationTurn]:
        """Return the turns of `case` that follow the first request.

        If the prompt ends with a user message, it is the first request and all the turns follow it.
        """
        ends_with_user_message = bool(self.prompt.templates and self.prompt.templates[-1].role == "user")
        return case.turns if ends_with_user_message else case.turns[1:]

    def build_request(self, case: Case, trial: int, run_seed: int | None) -> Request:
        messages = self.prompt.render(case.vars) if self.prompt.templates or not case.turns else ()
        if case.turns and len(self.get_follow_up_turns(case)) < len(case.turns):
            messages += (Message("user", case.turns[0].user),)
        return Request(
            prompt=get_last_user_text(messages),
            messages=messages,
            vars=case.vars,
            trial=trial,
            seed=case.derive_seed(run_seed, trial),
            tools=self.tool_registry.tools,
        )


class LoadedSuite(Struct, frozen=True, kw_only=True):
    """A validated suite with the command's options applied."""

    name: str
    path: Path
    variants: tuple[Variant, ...]
    cases: tuple[Case, ...]
    all_cases: tuple[Case, ...]
    """Every case, including the holdout and those that filters exclude."""
    splits: tuple[Split, ...]
    """The splits requested with `--split`."""
    other_split_cases: tuple[Case, ...]
    """The cases in the splits that are not selected."""
    judges: dict[str, ConfiguredSystem]
    """The grader and the embedder, if the cases need them."""
    filtered: bool
    repeat: int | None
    seed: int | None
    concurrency: int
    requests_per_minute: float | None
    max_cost: float | None
    resend: bool
    target_delta: float
    gate: GateSettings
    secrets: SecretRegistry
    replay: bool = True
    """Whether a run against git replays the base's model calls in the head."""
    cache: bool = True
    notices: tuple[str, ...] = ()
    """Messages about how a promptfoo config was read, to show before any call."""

    @property
    def shared_config(self) -> dict[str, Any]:
        return {role: system.config for role, system in self.judges.items()}

    @property
    def systems(self) -> list[ConfiguredSystem]:
        """The distinct systems that the run may call, including judges."""
        sources = [variant.source for variant in self.variants] + list(self.judges.values())
        return list(
            {id(system): system for system in sources if isinstance(system, ConfiguredSystem)}.values()
        )


def get_last_user_text(messages: Sequence[Message]) -> str:
    for message in reversed(messages):
        if message.role == "user":
            return message.content
    return ""
