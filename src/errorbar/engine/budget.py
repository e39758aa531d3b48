"""Record the cost of each attempt, and keep a run's total cost under `max_cost`."""

import asyncio
from collections import Counter

from msgspec.structs import replace

from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.pricing import CostCalculator
from errorbar.engine.retry import UsageCounter
from errorbar.records.exchange import Usage
from errorbar.records.run import TrialDetail, TrialResult
from errorbar.records.trace import CHARACTERS_PER_TOKEN, DEFAULT_OUTPUT_TOKENS
from errorbar.suite import Case, ConfiguredSystem, LoadedSuite, Variant

CostReservation = tuple[str, float]
"""A running trial's variant name, and the part of its cost in dollars that is known in advance."""


class CostBudget:
    """Enforces `max_cost` by reserving the highest expected cost of each running trial."""

    def __init__(
        self, max_cost_usd: float, suite: LoadedSuite, cache_policy: CachePolicy, monitor: RunMonitor
    ) -> None:
        self._max_cost_usd, self._suite, self._cache_policy, self._monitor = (
            max_cost_usd,
            suite,
            cache_policy,
            monitor,
        )
        self._cost_calculators = {id(system): CostCalculator(system) for system in suite.systems}
        self._spent_usd = 0.0
        self._max_trial_usd: dict[str, float] = {}
        self._max_failure_usd: dict[str, float] = {}
        self._max_input_tokens = 0
        self._in_flight: Counter[CostReservation] = Counter()
        self._released = asyncio.Event()
        self.is_closed = False

    async def reserve(self, variant: Variant, case: Case, index: int) -> CostReservation | None:
        """Wait until the trial fits within `max_cost_usd` and reserve its cost, or return `None`."""
        while not self.is_closed:
            reservation = (variant.name, self._get_known_cost(variant, case, index))
            if self._can_admit(reservation):
                self._in_flight[reservation] += 1
                return reservation
            if not self._in_flight:
                self._close(
                    f"Stopped at ${self._spent_usd:.4g}: another trial could cost "
                    f"${self._get_expected_cost(reservation):.4g}, "
                    f"and exceed max_cost=${self._max_cost_usd:g}."
                )
                break
            self._released.clear()
            await self._released.wait()
        return None

    def release(self, reservation: CostReservation, trial: TrialResult, cost_usd: float | None) -> None:
        """Release `reservation` and charge `cost_usd`, which is 0 with no response and `None` if unknown."""
        name, _ = reservation
        self._in_flight -= Counter([reservation])
        if cost_usd is None:
            self._close_on_unknown_cost("a response")
        elif trial.replay and trial.replay.calls:
            self._spent_usd += cost_usd
            # The next trial may be live, so it reserves what this one would have cost.
            nominal_usd = (trial.cost_usd or 0) + (trial.judge_cost_usd or 0)
            self._max_trial_usd[name] = max(self._max_trial_usd.get(name, 0), cost_usd, nominal_usd)
        elif cost_usd or (trial.calls and trial.outcome == "pass" and trial.cost_usd is not None):
            self._spent_usd += cost_usd
            self._max_trial_usd[name] = max(self._max_trial_usd.get(name, 0), cost_usd)
        self._released.set()

    def charge_failed_call(self, system: ConfiguredSystem) -> bool:
        """Charge a call that `system` received and failed. Return whether a retry is within the limit."""
        variants = self._suite.variants
        # A judge has no variant of its own, and its cost is part of every variant's trials.
        names = [variant.name for variant in variants if variant.source is system]
        names = names or [variant.name for variant in variants]
        estimate = self._estimate_call_cost(
            system, self._max_input_tokens, _get_token_limit(system) or DEFAULT_OUTPUT_TOKENS
        )
        costs = [] if estimate is None else [estimate]
        if not (price := system.provider.price) or price.input or price.output:
            costs += [self._max_trial_usd[name] for name in names if name in self._max_trial_usd]
        if not costs:
            self._close_on_unknown_cost("a failed call")
            return False
        self._spent_usd += (cost_usd := max(costs))
        for name in names:
            self._max_failure_usd[name] = max(self._max_failure_usd.get(name, 0), cost_usd)
        return self._is_within_limit(self._in_flight)

    def _get_known_cost(self, variant: Variant, case: Case, index: int) -> float:
        """Return the per-call and prompt cost of a trial, plus that of `max_tokens` until one is measured."""
        request = variant.build_request(case, index, self._suite.seed)
        input_tokens = sum(len(message.content) for message in request.messages) // CHARACTERS_PER_TOKEN
        self._max_input_tokens = max(self._max_input_tokens, input_tokens)
        calls: list[tuple[ConfiguredSystem, int]] = []
        if isinstance(system := variant.source, ConfiguredSystem):
            if self._cache_policy.is_cached(variant, system, case, request):
                input_tokens = 0
            else:
                calls.append((system, 1 + len(variant.get_follow_up_turns(case))))
        role = "grader" if "grader" in self._suite.judges else "embedder"
        # The verdict on a replayed answer may be in the cache too.
        if (
            case.judges
            and role in self._suite.judges
            and (calls or not self._cache_policy.by_role[role].can_read)
        ):
            calls.append((self._suite.judges[role], sum(check.max_calls for check in case.judges)))
        is_measured = variant.name in self._max_trial_usd
        return sum(
            call_count
            * (
                self._estimate_call_cost(
                    called_system, input_tokens, 0 if is_measured else _get_token_limit(called_system)
                )
                or 0
            )
            for called_system, call_count in calls
        )

    def _estimate_call_cost(
        self, system: ConfiguredSystem, input_tokens: int, output_tokens: int
    ) -> float | None:
        return self._cost_calculators[id(system)].compute_usage_cost(
            Usage(input_tokens=input_tokens, output_tokens=output_tokens)
        )

    def _get_expected_cost(self, reservation: CostReservation) -> float:
        name, known_usd = reservation
        return max(known_usd, self._max_trial_usd.get(name, 0), self._max_failure_usd.get(name, 0))

    def _can_admit(self, reservation: CostReservation) -> bool:
        """Return whether `reservation` may start. A trial runs alone if its variant has no measured cost."""
        reservations = self._in_flight + Counter([reservation])
        is_measured = all(name in self._max_trial_usd for name, _ in reservations)
        if not is_measured and (self._in_flight or self._spent_usd >= self._max_cost_usd):
            return False
        return self._is_within_limit(reservations)

    def _is_within_limit(self, reservations: Counter[CostReservation]) -> bool:
        reserved_usd = sum(
            self._get_expected_cost(reservation) * count for reservation, count in reservations.items()
        )
        return self._spent_usd + reserved_usd <= self._max_cost_usd * (1 + 1e-9)

    def _close_on_unknown_cost(self, subject: str) -> None:
        self._close(
            f"Stopped: {subject}'s cost is unknown, so max_cost cannot be enforced. "
            "Give its provider a 'price'."
        )

    def _close(self, message: str) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._monitor.on_notice(message)


def _get_token_limit(system: ConfiguredSystem) -> int:
    """Return the `max_tokens` that the suite sets for `system`, or 0."""
    return int(system.config.get("max_tokens") or 0)


def get_attempt_costs(result: TrialResult | None) -> tuple[TrialResult, ...]:
    """Return the usage and cost of each attempt that `result` covers."""
    if result is None:
        return ()
    return result.bills or (replace(result, reason="", checks=(), failed_attempts=0, retried_errors=0),)


def create_attempt_cost(
    digest: str | None, counter: UsageCounter, judge_counter: UsageCounter | None, retry_cause: str = ""
) -> TrialResult:
    judge_counter = judge_counter if judge_counter and judge_counter.calls else None
    return TrialResult(
        outcome="error",
        reason=retry_cause,
        digest=digest,
        calls=counter.calls,
        model_calls=counter.model_calls,
        unattributed=counter.unattributed,
        usage=counter.usage,
        cost_usd=counter.total_cost_usd,
        judge_calls=judge_counter.calls if judge_counter else 0,
        judge_usage=judge_counter.usage if judge_counter else None,
        judge_cost_usd=judge_counter.total_cost_usd if judge_counter else None,
    )


def add_attempt_costs(
    trial: TrialDetail,
    previous_result: TrialResult | None,
    counter: UsageCounter,
    judge_counter: UsageCounter | None,
    retry_cause: str = "",
) -> TrialDetail:
    """Return `trial` with the attempt costs of `previous_result`, followed by those of this attempt."""
    has_other_spending = counter.model_calls is not None and (
        (counter.usage, counter.cost_usd) != (trial.usage, trial.cost_usd)
    )
    is_partly_cached = counter.calls and counter.cache_hits
    if not (
        previous_result or retry_cause or counter.failed_cost_usd or is_partly_cached or has_other_spending
    ):
        return trial
    attempt_cost = replace(
        create_attempt_cost(trial.digest, counter, judge_counter, retry_cause), outcome=trial.outcome
    )
    return replace(trial, bills=(*get_attempt_costs(previous_result), attempt_cost))
