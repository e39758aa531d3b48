"""Execute and grade one trial, from its request to its record in the run file."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial

from msgspec.structs import replace

from errorbar.engine.attribution import (
    CAUSE_INFRASTRUCTURE,
    CAUSE_INTERRUPTED,
    get_retry_cause,
    is_app_config,
    is_retryable,
)
from errorbar.engine.budget import CostBudget, add_attempt_costs, create_attempt_cost, get_attempt_costs
from errorbar.engine.cache_policy import CachePolicy, ResponseCache
from errorbar.engine.captured_calls import describe_model_call, select_tool_calls
from errorbar.engine.conversation import ConversationRunner, ToolRunner
from errorbar.engine.limits import FixedRateLimiter, ThreadLimiter, create_thread_limiter
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.provider_client import JudgeClient, ProviderClient
from errorbar.engine.redaction import redact_trial
from errorbar.engine.replay import ReplayCoordinator
from errorbar.engine.retry import ProviderCaller, RetryingCaller, UsageCounter, add_costs
from errorbar.engine.trial_grading import grade_trial
from errorbar.providers import ProviderError
from errorbar.providers.capture.recorder import OUTSIDE_SYSTEM, SCOPE, UNATTRIBUTED
from errorbar.providers.replay_session import current_replay
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Request, Response, ToolCall
from errorbar.records.run import TrialDetail, TrialResult
from errorbar.records.trace import compact_trace
from errorbar.records.var_reads import VarReads, current_var_reads
from errorbar.suite import (
    Case,
    ConfiguredSystem,
    ConversationTurn,
    LoadedSuite,
    SavedAnswer,
    Variant,
)

TrialKey = tuple[str, str, int]
"""A variant's name, a case's id and a trial's index."""

_UNGRADED_REASON = "the run stopped before this answer was graded"
_SIDE_EFFECT_REASON = (
    "the run stopped after this call was sent, and it has side effects. --resume --resend sends it again"
)

_NO_RESPONSE = Response("")


class TrialRunner:
    """Executes, grades and writes the trials of one suite."""

    def __init__(
        self,
        suite: LoadedSuite,
        cache_policy: CachePolicy,
        monitor: RunMonitor,
        write_trial: Callable[[TrialDetail], None],
        ungraded: Mapping[TrialKey, TrialDetail],
        budget: CostBudget | None = None,
        create_caller: Callable[[ConfiguredSystem], ProviderCaller] | None = None,
        replay: ReplayCoordinator | None = None,
    ) -> None:
        """Create a runner. `ungraded` holds answers that an earlier attempt at the run did not grade."""
        self._suite, self._cache_policy, self._write_trial, self._ungraded = (
            suite,
            cache_policy,
            write_trial,
            ungraded,
        )
        self._replay = replay
        self._is_app = {variant.name: is_app_config(variant.info.config) for variant in suite.variants}
        rate_limiter = FixedRateLimiter(suite.requests_per_minute) if suite.requests_per_minute else None
        callers = {
            id(system): create_caller(system)
            if create_caller
            else RetryingCaller(
                system,
                suite.concurrency,
                rate_limiter,
                suite.secrets,
                monitor,
                partial(budget.charge_failed_call, system) if budget else None,
                create_thread_limiter(system.provider, suite.concurrency),
            )
            for system in ([] if cache_policy.offline else suite.systems)
        }

        def create_client(system: ConfiguredSystem, cache: ResponseCache) -> ProviderClient:
            return ProviderClient(system, cache, callers.get(id(system)), suite.secrets)

        self._clients = {
            variant.name: create_client(variant.source, cache_policy.by_variant[variant.name])
            for variant in suite.variants
            if isinstance(variant.source, ConfiguredSystem)
        }
        self._judge_clients = {
            role: create_client(system, cache_policy.by_role[role]) for role, system in suite.judges.items()
        }
        self._tool_runners = {
            variant.name: ToolRunner(
                variant,
                self._clients[variant.name],
                ThreadLimiter(variant.source.provider.timeout_s, suite.concurrency),
                offline=cache_policy.offline,
            )
            for variant in suite.variants
            if isinstance(variant.source, ConfiguredSystem)
        }

    def should_retry(self, trial_key: TrialKey, error: TrialResult) -> bool:
        """Return whether to retry the trial that ended in `error`, without repeating a side effect."""
        has_answer, client = trial_key in self._ungraded, self._clients.get(trial_key[0])
        if not is_retryable(error, is_app=self._is_app[trial_key[0]], has_answer=has_answer):
            return False
        has_side_effects = (
            client is not None and client.system.provider.side_effects and not self._suite.resend
        )
        return not (has_side_effects and error.calls > 0 and not has_answer)

    def create_counter(self, variant: Variant, previous_result: TrialResult | None) -> UsageCounter:
        """Return a trial's counter, which continues the error counts of `previous_result`."""
        counter = UsageCounter(is_app=self._is_app[variant.name])
        if previous_result:
            counter.failed_attempts, counter.retried_errors = (
                previous_result.failed_attempts,
                previous_result.retried_errors,
            )
            if (
                previous_result.digest is None
                and previous_result.calls
                and get_retry_cause(previous_result) != CAUSE_INTERRUPTED
            ):
                counter.retried_errors += 1
        return counter

    async def run(
        self, variant: Variant, case: Case, index: int, previous_result: TrialResult | None = None
    ) -> tuple[TrialDetail, float | None]:
        """Run and write one trial. Return it, and the cost of its responses or `None` if that is unknown.

        `previous_result` is the error that the trial replaces.
        """
        trial_key, counter, judge_client = (
            (variant.name, case.id, index),
            self.create_counter(variant, previous_result),
            None,
        )
        var_reads = VarReads()
        var_reads.reads_all = trial_key in self._ungraded
        current_var_reads.set(var_reads)
        SCOPE.set(OUTSIDE_SYSTEM)
        replayer = None
        if self._replay and trial_key not in self._ungraded:
            replayer = self._replay.begin_trial(variant.name, case, index)
        with current_replay.set(replayer.session if replayer else None):
            trial = self._ungraded.get(trial_key) or await self._generate_answer(
                variant, case, index, counter, previous_result
            )
        if replayer and replayer.must_restart:
            return await self._restart_trial(variant, case, index, previous_result, counter)
        if replayer:
            trial = replayer.annotate_trial(trial, self._suite.secrets)
        cost_usd, retry_cause, client = counter.budget_cost_usd, "", self._clients.get(variant.name)
        is_unmetered = cost_usd is None and counter.usage is None and counter.model_calls is None
        if is_unmetered and client and client.is_free_without_calls():
            cost_usd = 0.0
        if trial.output is not None:
            if counter.calls and case.is_slow_to_grade:
                # A kill during grading must not lose an answer that was paid for.
                self._write_trial(
                    redact_trial(
                        add_attempt_costs(trial, previous_result, counter, None), self._suite.secrets
                    )
                )
            judge_client = (
                JudgeClient(
                    self._judge_clients.get("grader"), self._judge_clients.get("embedder"), trial, replayer
                )
                if self._judge_clients
                else None
            )
            trial = await self._grade_answer(trial, case, judge_client)
            if judge_client:
                cost_usd = add_costs(cost_usd, judge_client.budget_cost_usd)
        elif trial.outcome == "error" and counter.is_app and counter.calls and not trial.system_error:
            retry_cause = CAUSE_INFRASTRUCTURE
        if client:
            client.count_unattributed(UNATTRIBUTED.take_calls(), counter)
        if counter.unattributed:
            trial = replace(trial, unattributed=counter.unattributed)
            cost_usd = add_costs(cost_usd, counter.unattributed_cost_usd)
        if self._replay and replayer:
            trial = replayer.mark_identical(trial)
            self._replay.store_recording(trial, replayer)
        if case.template_fingerprint and self._are_var_reads_known(variant, case, counter, var_reads):
            trial = replace(trial, read_vars=var_reads.get_names())
        trial = redact_trial(
            add_attempt_costs(trial, previous_result, counter, judge_client, retry_cause), self._suite.secrets
        )
        self._write_trial(trial)
        return trial, cost_usd

    async def _restart_trial(
        self,
        variant: Variant,
        case: Case,
        index: int,
        previous_result: TrialResult | None,
        counter: UsageCounter,
    ) -> tuple[TrialDetail, float | None]:
        """Run a trial live after replay made it fail. Only the cost in `counter` is kept."""
        discarded = replace(
            previous_result or TrialResult(outcome="error"),
            bills=(*get_attempt_costs(previous_result), create_attempt_cost(None, counter, None)),
        )
        trial, cost_usd = await self.run(variant, case, index, discarded)
        return trial, add_costs(cost_usd, counter.budget_cost_usd)

    def _are_var_reads_known(
        self, variant: Variant, case: Case, counter: UsageCounter, var_reads: VarReads
    ) -> bool:
        if not isinstance(variant.source, ConfiguredSystem) or variant.source.provider.may_read_any_var():
            return False
        if counter.cache_hits and not variant.source.provider.is_model:
            return False  # A cached function is not called.
        # A function that seems to have no input at all has read its vars through a C extension.
        return bool(var_reads.names or case.turns) or len(case.var_digests or ()) < len(case.vars)

    def _write_checkpoint(
        self, trial_key: TrialKey, previous_result: TrialResult | None, counter: UsageCounter, reason: str
    ) -> None:
        """Write an error record for the trial, which is final if the run is killed before it ends."""
        calls = max(1, counter.calls)
        attempt_cost = replace(create_attempt_cost(None, counter, None, CAUSE_INTERRUPTED), calls=calls)
        self._write_trial(
            TrialDetail(
                variant=trial_key[0],
                case=trial_key[1],
                index=trial_key[2],
                outcome="error",
                reason=reason,
                calls=calls,
                failed_attempts=counter.failed_attempts,
                retried_errors=counter.retried_errors,
                bills=(*get_attempt_costs(previous_result), attempt_cost),
            )
        )

    async def _generate_answer(
        self,
        variant: Variant,
        case: Case,
        index: int,
        counter: UsageCounter,
        previous_result: TrialResult | None,
    ) -> TrialDetail:
        request, regrade = variant.build_request(case, index, self._suite.seed), False
        if isinstance(variant.source, ConfiguredSystem):
            write_checkpoint = partial(
                self._write_checkpoint, (variant.name, case.id, index), previous_result
            )
            if variant.source.provider.side_effects and not self._cache_policy.offline:
                write_checkpoint(counter, _SIDE_EFFECT_REASON)
            elif counter.is_app:
                counter.save_progress = write_checkpoint
            answer = await self._run_conversation(variant, case, request, counter)
        else:
            saved_answers = variant.source[case.id]
            answer, regrade = saved_answers[index % len(saved_answers)], index >= len(saved_answers)
        response = answer.response or _NO_RESPONSE
        return TrialDetail(
            variant=variant.name,
            case=case.id,
            index=index,
            outcome="fail" if answer.failed else "error",
            score=0.0 if answer.failed else None,
            reason=answer.reason or _UNGRADED_REASON,
            digest=_digest_response(response) if answer.response else None,
            latency_ms=answer.latency_ms,
            usage=answer.usage,
            cost_usd=answer.cost_usd,
            model=response.model,
            stop=response.stop,
            calls=counter.calls,
            model_calls=counter.model_calls,
            failed_attempts=counter.failed_attempts + (0 if regrade else answer.failed_attempts),
            retried_errors=counter.retried_errors,
            system_error=answer.system_error,
            replayed=answer.replayed,
            regrade=regrade,
            messages=request.messages if answer.messages is None else answer.messages,
            output=response.output if answer.response else None,
            reasoning=response.reasoning,
            stop_reason=response.stop_reason,
            tool_calls=select_tool_calls(response, case),
            retrieved=response.retrieved,
            scores=response.scores,
            metadata=response.metadata,
            turns=answer.turns,
            trace=compact_trace(counter.trace) if counter.trace else (),
            traceback=answer.traceback,
            seed=request.seed,
        )

    async def _run_conversation(
        self, variant: Variant, case: Case, request: Request, counter: UsageCounter
    ) -> SavedAnswer:
        client, namespace = (
            self._clients[variant.name],
            self._cache_policy.get_namespace(variant, case, request.trial),
        )

        if not client.system.provider.is_model:
            return await _run_app_conversation(
                client, request, case, variant.get_follow_up_turns(case), namespace, counter
            )

        key = b""

        async def send_request(request: Request) -> SavedAnswer:
            nonlocal key
            answer, key = await client.send_request(request, namespace, counter)
            client.cache_answer(key, answer)
            return answer

        async def send_traced_request(request: Request) -> SavedAnswer:
            started_at, cache_hits = time.time(), counter.cache_hits
            answer = await send_request(request)
            call = describe_model_call(client.system, request, answer, started_at)
            counter.trace += (replace(call, replayed=counter.cache_hits > cache_hits),)
            return answer

        async def call_tool(call: ToolCall, index: int) -> str:
            return await self._tool_runners[variant.name].get_result(call, case, f"{key.hex()}.{index}")

        if not case.turns and not request.tools:
            # The trial's own fields describe a single call, so a trace would only repeat them.
            return await send_request(request)
        return await ConversationRunner(
            request, case, send_traced_request, (variant.tool_registry, call_tool)
        ).run(variant.get_follow_up_turns(case))

    async def _grade_answer(
        self, trial: TrialDetail, case: Case, judge_client: JudgeClient | None
    ) -> TrialDetail:
        graded = await grade_trial(trial, case, judge_client)
        reason = graded.reason
        if trial.stop == "length" and graded.outcome == "fail":
            client = self._clients.get(trial.variant)
            limit = client.system.provider.get_limit_setting_name() if client else "the output limit"
            reason = f"cut off at the token limit (raise {limit}): {reason}"
        trial = replace(
            trial,
            outcome=graded.outcome,
            score=graded.score,
            reason=reason,
            checks=graded.checks,
            labels=graded.labels,
        )
        if judge_client is None:
            return trial
        return replace(
            trial,
            retried_errors=trial.retried_errors + judge_client.retried_errors,
            judge_calls=judge_client.calls,
            judge_replays=judge_client.cache_hits,
            judge_usage=judge_client.usage,
            judge_cost_usd=judge_client.total_cost_usd if judge_client.calls else None,
        )


async def _run_app_conversation(
    client: ProviderClient,
    request: Request,
    case: Case,
    later_turns: Sequence[ConversationTurn],
    namespace: str,
    counter: UsageCounter,
) -> SavedAnswer:
    """Run every turn against the user's own system, and cache all of the responses or none.

    The system may hold state between turns.
    """
    exit_stack, keyed_answers = AsyncExitStack(), []

    async def send_request(request: Request) -> SavedAnswer:
        keyed_answers.append(await client.send_request(request, namespace, counter, exit_stack))
        return keyed_answers[-1][0]

    answer = None
    try:
        async with exit_stack:
            answer = await (
                ConversationRunner(request, case, send_request).run(later_turns)
                if later_turns
                else send_request(request)
            )
    except ProviderError as error:
        # A failed teardown must not hide a crash or a timeout.
        if answer is None or answer.response:
            answer = SavedAnswer(response=None, reason=str(error))
    assert answer
    if answer.response:
        for turn_answer, key in keyed_answers:
            client.cache_answer(key, turn_answer, counter.failed_attempts)
    elif counter.failed_attempts and counter.calls:
        first_miss = next(key for turn_answer, key in keyed_answers if not turn_answer.replayed)
        client.cache.put_failed_attempts(first_miss, counter.failed_attempts)
    return answer


def _digest_response(response: Response) -> str:
    calls = [(call.name, call.arguments) for call in response.tool_calls or ()]
    return compute_digest(response.output.encode() + (encode_canonical_json(calls) if calls else b""))
