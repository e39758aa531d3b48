"""The table of gate options, from which the CLI flags, pytest options and Python keywords are generated.

It imports only the standard library, because `--help` and every pytest session load it.
"""

from typing import Literal, NamedTuple

type OptionScope = Literal["sequential", "comparison", "report"]
"""Where an option applies: a sequential test against a baseline, any comparison, or any report."""

EXPECT_FAILURE_ADVICE = "set 'expect_failure: true'"
"""The clause of a finding that the pytest plugin replaces, because tests have no such suite key."""


class GateOption(NamedTuple):
    """One gate option. `name` is the field of `settings.Options` that holds its value."""

    name: str
    value_type: Literal["rate", "ratio", "count", "reference", "boolean"]
    scope: OptionScope
    help: str
    enabled_by_default: bool = False
    in_pytest: bool = True

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def metavar(self) -> str | None:
        return {"rate": "RATE", "ratio": "RATIO", "count": "N", "reference": "REF"}.get(self.value_type)


GATE_OPTIONS = (
    GateOption(
        "against",
        "reference",
        "sequential",
        "Compare the run with `git:REF`, `baseline`, `server:baseline`, `latest`, a run id or a file.",
    ),
    GateOption("tolerance", "rate", "sequential", "The smallest drop that the gate must detect, such as 3%."),
    GateOption("max_calls", "count", "sequential", "The maximum number of trials that the gate may run."),
    GateOption(
        "alpha", "rate", "comparison", "The maximum false positive rate of a comparison. Default: 5%."
    ),
    GateOption(
        "block_broken",
        "boolean",
        "comparison",
        "Count one broken case as a regression.",
        enabled_by_default=True,
    ),
    GateOption(
        "max_cost_ratio",
        "ratio",
        "comparison",
        "Block if the cost is significantly above this multiple of the base's.",
    ),
    GateOption(
        "max_token_ratio",
        "ratio",
        "comparison",
        "Block if token usage is significantly above this multiple of the base's.",
    ),
    GateOption(
        "max_latency_ratio",
        "ratio",
        "comparison",
        "Block if latency is significantly above this multiple of the base's.",
    ),
    GateOption("error_budget", "rate", "report", "The fraction of trials that may be ungraded. Default: 0."),
    GateOption(
        "min_pass_rate", "rate", "report", "Pass only if the pass rate is significantly above this value."
    ),
    GateOption("strict", "boolean", "report", "Fail on any newly failing case. For deterministic systems."),
    GateOption("allow_inconclusive", "boolean", "report", "Do not fail if the verdict is inconclusive."),
    GateOption(
        "target_delta",
        "rate",
        "report",
        "The change that the suite should be able to detect. Default: 5%.",
        in_pytest=False,
    ),
)


def select_gate_options(*scopes: OptionScope) -> list[GateOption]:
    return [option for option in GATE_OPTIONS if option.scope in scopes]
