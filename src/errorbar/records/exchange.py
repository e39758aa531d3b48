"""The requests and responses of providers, and the inputs and results of checks."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

Stop = Literal["end", "length", "refusal", "tools", "other"]
"""The reason that a response ended. `other` is an unrecognized reason, and never a normal end."""


class Tool(Struct, frozen=True, kw_only=True):
    """The definition of a tool that is sent to a model. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: Any = None
    """A mapping, or the raw text if it is not a JSON object."""
    id: str | None = None
    result: str | None = None


class Passage(Struct, frozen=True, omit_defaults=True):
    """A document or chunk that the system retrieved."""

    id: str | None = None
    text: str | None = None


class Message(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    """An assistant's tool calls with their results. Each provider encodes the results for its API."""
    turn: Any = None
    """The `turn` of the response that this message repeats."""


class Request(Struct, frozen=True, kw_only=True):
    """The input that a provider receives for one trial."""

    prompt: str
    """The rendered prompt; for a chat, its last user message."""
    messages: tuple[Message, ...]
    vars: dict[str, Any]
    trial: int = 0
    """The zero-based index of this repeat of the case."""
    seed: int | None = None
    reply_schema: dict[str, Any] | None = None
    """A JSON Schema that the response must match. Judges set it."""
    tools: tuple[Tool, ...] = ()
    embed: tuple[str, ...] = ()
    """Texts for an embedder, whose output is a JSON list with a vector for each."""


TokenCount = Annotated[int, Meta(ge=-(2**53), le=2**53)]
"""A token count, bounded so that a float represents it exactly."""


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Token counts, with `None` for unknown.

    Input includes cache reads and writes; output includes reasoning.
    """

    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cached_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None
    cache_write_tokens: TokenCount | None = None
    cache_write_1h_tokens: TokenCount | None = None
    """The part of `cache_write_tokens` with a TTL of one hour, which has a higher price."""

    @property
    def is_complete(self) -> bool:
        return self.input_tokens is not None and self.output_tokens is not None

    def __add__(self, other: Usage | None) -> Usage:
        pairs = zip(structs.astuple(self), structs.astuple(other or Usage()), strict=True)
        sums = [None if left is None or right is None else left + right for left, right in pairs]
        return Usage(**dict(zip(self.__struct_fields__, sums, strict=True)))


class TurnMetrics(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The retrieved passages, scores, usage and cost of one conversation turn."""

    retrieved: tuple[Passage, ...] | None = None
    scores: dict[str, float] = {}
    usage: Usage | None = None
    latency_ms: float | None = None
    cost_usd: float | None = None
    stop: Stop | None = None


class Response(Struct, frozen=True, omit_defaults=True):
    """A provider's response. Checks receive `output` and never `reasoning`."""

    output: str
    reasoning: str | None = None
    usage: Usage | None = None
    model: str | None = None
    """The model name that the response reports."""
    stop: Stop | None = None
    """`None` if the provider reports no stop reason."""
    stop_reason: str | None = None
    """The provider's raw value for `stop`."""
    tool_calls: tuple[ToolCall, ...] | None = None
    """The calls that a model API requests, or that another system made. `None` if not reported."""
    turn: Any = None
    """A model API's response as JSON data, if later requests must resend more than `output`."""
    retrieved: tuple[Passage, ...] | None = None
    """In rank order, most relevant first."""
    scores: dict[str, float] = {}
    """Metrics that the system reports about itself, for use by checks."""
    cost_usd: float | None = None
    """The cost, if the provider reports it."""
    metadata: dict[str, Any] = {}
    """Other keys that the system returned beside `output`, or a refusal's text. Only code can grade it."""
    has_captured_tool_calls: bool = False
    """Whether `tool_calls` come from the system's captured model calls, and not from its answer."""


Outcome = Literal["pass", "fail", "error"]


class Answer(Struct, frozen=True, kw_only=True):
    """The input of a check: an output and the request that produced it."""

    text: str
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    vars: dict[str, Any] = {}
    tool_calls: tuple[ToolCall, ...] | None = None
    """The tool calls in order, with their results. `None` if the system does not report them."""
    retrieved: tuple[Passage, ...] | None = None
    scores: dict[str, float] = {}
    usage: Usage | None = None
    latency_ms: float | None = None
    cost_usd: float | None = None
    stop: Stop | None = None
    metadata: dict[str, Any] = {}


ScoreDirection = Literal["higher", "lower", "neither"]


class NamedScore(Struct, frozen=True, gc=False):
    """A number on any scale that a check read or computed. A gate compares it with the base's."""

    name: str
    value: float
    better: ScoreDirection


class CheckResult(Struct, frozen=True, omit_defaults=True, gc=False):
    """The result of one check on one trial. `score` is in [0, 1], or `None` if it errored or was skipped."""

    name: str
    outcome: Literal["pass", "fail", "error", "skipped"]
    score: float | None = None
    reason: str = ""
    named_score: NamedScore | None = None
