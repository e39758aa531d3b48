"""The options of a run and the choice of statistical methods, from the suite or from flags."""

import re
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

MAX_REPEAT = 100_000

Fraction = Annotated[float, Meta(ge=0, le=1)]
Repeat = Annotated[int, Meta(ge=1, le=MAX_REPEAT)]
Concurrency = Annotated[int, Meta(ge=1, le=10_000)]
Alpha = Annotated[float, Meta(ge=0.0001, le=0.5)]
ErrorBudget = Annotated[float, Meta(ge=0, lt=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e9)]
CallCount = Annotated[int, Meta(ge=1)]
TargetDelta = Annotated[float, Meta(ge=0.0001, lt=1)]
_ShardNumber = Annotated[int, Meta(ge=1, le=10_000)]
Shard = tuple[_ShardNumber, _ShardNumber]
"""The 1-based shard index and the shard count."""


class GateSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The criteria that a run must meet in order to pass."""

    min_pass_rate: Fraction | None = None
    error_budget: ErrorBudget = 0
    strict: bool = False
    allow_inconclusive: bool = False
    alpha: Alpha = 0.05
    tolerance: TargetDelta | None = None
    max_calls: CallCount | None = None
    block_broken: bool = True
    max_cost_ratio: PositiveFloat | None = None
    max_token_ratio: PositiveFloat | None = None
    max_latency_ratio: PositiveFloat | None = None


class RecordingTarget(Struct, frozen=True):
    """How a recording updates the baseline `file`, which is relative to the suite's directory."""

    mode: Literal["replace", "update", "deepen", "accept"]
    file: str


class RunOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One invocation's overrides of the suite. `None` or an empty tuple keeps the suite's setting."""

    repeat: Repeat | None = None
    seed: int | None = None
    concurrency: Concurrency | None = None
    requests_per_minute: PositiveFloat | None = None
    max_cost: PositiveFloat | None = None
    floor_and_ceiling: bool = False
    resend: bool = False
    scheduler: Annotated[str, Meta(min_length=1)] | None = None
    shard: Shard | None = None

    filters: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    providers: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    accept_spent_holdout: bool = False

    use: tuple[str, ...] = ()
    grader: str | None = None
    embedder: str | None = None
    metrics: tuple[str, ...] = ()
    outputs: str | None = None

    cache: Literal["on", "off", "only"] | None = None
    """If `None`, cached responses are used unless the run is gated."""
    grader_cache: bool = True

    against: str | None = None
    min_pass_rate: Fraction | None = None
    strict: bool | None = None
    allow_inconclusive: bool | None = None
    alpha: Alpha | None = None
    error_budget: ErrorBudget | None = None
    tolerance: TargetDelta | None = None
    max_calls: CallCount | None = None
    block_broken: bool | None = None
    max_cost_ratio: PositiveFloat | None = None
    max_token_ratio: PositiveFloat | None = None
    max_latency_ratio: PositiveFloat | None = None
    target_delta: TargetDelta | None = None

    recording: RecordingTarget | None = None
    confirms: tuple[str, str] | None = None
    """The base and the head whose comparison this run repeats, each as `RUN#VARIANT`."""

    def override_gate(self, gate: GateSettings) -> GateSettings:
        """Return `gate` with each field overridden by the option of the same name, unless that is `None`."""
        names = GateSettings.__struct_fields__
        overrides = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        return GateSettings(**{name: getattr(gate, name) for name in names} | overrides)


IntervalName = Literal["auto", "wilson", "clopper-pearson", "beta", "bootstrap"]
MethodName = Literal["auto", "paired", "mcnemar", "sign-flip", "bootstrap", "unpaired", "newcombe", "welch"]

UNPAIRED_METHODS: tuple[MethodName, ...] = ("unpaired", "newcombe", "welch")


class TrialReducer(Struct, frozen=True):
    """The function that reduces a case's trials to one value: mean, pass@k or pass^k."""

    sign: Literal["", "@", "^"] = ""
    k: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "mean":
            return cls()
        if not (match := re.fullmatch(r"pass([@^])([1-9]\d{0,5})", text)):
            raise ValueError(f"{text!r} is not a reducer. Write mean, pass@K or pass^K, as in pass^3.")
        return cls("@" if match[1] == "@" else "^", int(match[2]))

    def __str__(self) -> str:
        return f"pass{self.sign}{self.k}" if self.sign else "mean"


class StatisticalMethods(Struct, frozen=True, kw_only=True):
    """The statistical methods that a report uses."""

    interval: IntervalName = "auto"
    """The confidence interval method for one system's rate."""
    method: MethodName = "auto"
    """The method for a difference on new cases from the same population."""
    reducer: TrialReducer = TrialReducer()
