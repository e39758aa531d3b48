"""Run one trial's conversation: its scripted turns, and the rounds of tool calls in each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import reduce

from msgspec.structs import replace

from errorbar.engine.limits import ThreadLimiter
from errorbar.engine.provider_client import ProviderClient
from errorbar.providers import ProviderError
from errorbar.records.digest import encode_canonical_json
from errorbar.records.exchange import Message, Request, Response, ToolCall, TurnMetrics, Usage
from errorbar.store import CachedResponse
from errorbar.suite import Case, ConversationTurn, SavedAnswer, ToolRegistry, Variant, get_last_user_text
from errorbar.user_code import UserFunctionError

SendRequest = Callable[[Request], Awaitable[SavedAnswer]]
CallTool = Callable[[ToolCall, int], Awaitable[str]]
"""Takes a tool call of the last response, and its index in that response."""


class ConversationRunner:
    """Runs a case's turns. They do not depend on the checks, so a stored conversation can be regraded."""

    def __init__(
        self,
        request: Request,
        case: Case,
        send_request: SendRequest,
        tools: tuple[ToolRegistry, CallTool] | None = None,
    ) -> None:
        """Use `tools` to execute a model API's tool calls. Any other system executes its own."""
        self._request, self._case, self._send_request = request, case, send_request
        self._toolbox = tools[0] if tools else None
        self._call_tool = tools[1] if tools else None
        self._request_messages = list(request.messages)
        self._stored_messages = list(request.messages)
        """The stored form: one assistant message for each turn, with all of that turn's tool calls."""
        self._answers: list[SavedAnswer] = []

    async def run(self, later_turns: Sequence[ConversationTurn]) -> SavedAnswer:
        """Return the last answer, with the whole conversation's messages, usage, cost and latency."""
        turns: list[TurnMetrics] = []
        for turn in (*later_turns, None):
            start_index = len(self._answers)
            answer = await self._run_turn()
            if (response := answer.response) is None:
                break
            turns.append(
                replace(
                    _sum_metrics(self._answers[start_index:]),
                    retrieved=response.retrieved,
                    scores=response.scores,
                    stop=response.stop,
                )
            )
            if turn:
                self._request_messages.append(
                    Message("assistant", response.output, self._get_pending_calls(), response.turn)
                )
                self._stored_messages.append(Message("assistant", response.output, response.tool_calls or ()))
                for messages in (self._request_messages, self._stored_messages):
                    messages.append(Message("user", turn.user))
        if response and any(step.response and step.response.tool_calls is not None for step in self._answers):
            # A system that reports its tool calls in one turn is assumed to report them in every turn.
            response = replace(response, tool_calls=response.tool_calls or ())
        totals = _sum_metrics(self._answers)
        return replace(
            answer,
            response=response,
            messages=tuple(self._stored_messages),
            usage=totals.usage,
            cost_usd=totals.cost_usd,
            latency_ms=totals.latency_ms,
            turns=tuple(turns) if later_turns else (),
            replayed=all(step.replayed for step in self._answers),
        )

    def _get_pending_calls(self) -> tuple[ToolCall, ...]:
        """Return the last response's tool calls, which no earlier request has included."""
        last_response = self._answers[-1].response
        # Capture must not change what the system receives in its next turn.
        if last_response is None or last_response.has_captured_tool_calls:
            return ()
        return last_response.tool_calls or ()

    async def _run_turn(self) -> SavedAnswer:
        executed_calls: list[ToolCall] = []
        round_count, toolbox, case = 0, self._toolbox, self._case
        while True:
            prompt = get_last_user_text(self._request_messages)
            answer = await self._send_request(
                replace(self._request, prompt=prompt, messages=tuple(self._request_messages))
            )
            self._answers.append(answer)
            if (response := answer.response) is None:
                return answer
            if (requested_calls := response.tool_calls) is None:
                return answer
            if not (
                toolbox
                and self._call_tool
                and requested_calls
                and response.stop == "tools"
                and toolbox.can_answer(requested_calls, case.tool_results)
            ):
                return replace(
                    answer, response=replace(response, tool_calls=(*executed_calls, *requested_calls))
                )
            if round_count == toolbox.max_rounds:
                self._stored_messages.append(
                    Message("assistant", response.output, (*executed_calls, *requested_calls))
                )
                reason = f"it was still calling tools after {round_count} rounds (max_tool_rounds)"
                return SavedAnswer(response=None, reason=reason, failed=True)
            try:
                calls = [
                    replace(call, result=await self._call_tool(call, index))
                    for index, call in enumerate(requested_calls)
                ]
            except ProviderError as error:
                return SavedAnswer(response=None, reason=str(error))
            except (UserFunctionError, TypeError) as tool_error:
                return SavedAnswer(
                    response=None,
                    reason=f"a tool broke: {tool_error}",
                    system_error=True,
                    failed_attempts=1,
                    traceback=getattr(tool_error, "traceback", None),
                )
            self._request_messages.append(Message("assistant", response.output, tuple(calls), response.turn))
            executed_calls += calls
            round_count += 1


def _sum_metrics(answers: Sequence[SavedAnswer]) -> TurnMetrics:
    answered = [answer for answer in answers if answer.response]
    usages, costs = [answer.usage for answer in answered], [answer.cost_usd for answer in answered]
    return TurnMetrics(
        usage=reduce(Usage.__add__, usages[1:], first_usage)
        if usages and (first_usage := usages[0])
        else None,
        cost_usd=None if not costs or None in costs else sum(filter(None, costs)),
        latency_ms=round(sum(answer.latency_ms or 0 for answer in answered), 2) if answered else None,
    )


class ToolRunner:
    """Executes one variant's tools. Tool functions can have side effects, so `offline` never calls them."""

    def __init__(
        self, variant: Variant, client: ProviderClient, thread_limiter: ThreadLimiter, *, offline: bool
    ) -> None:
        self._toolbox, self._config = variant.tool_registry, variant.info.config
        self._cache, self._timeout_s = client.cache, client.system.provider.timeout_s
        self._thread_limiter, self._offline = thread_limiter, offline

    async def get_result(self, call: ToolCall, case: Case, call_id: str) -> str:
        """Return the result of `call`. `call_id` identifies the call across runs.

        Raise `UserFunctionError` if the tool raises or times out, and `ProviderError` if it cannot be called.
        """
        if not self._toolbox.runs_function(call, case.tool_results):
            return await self._toolbox.execute_call(call, case.tool_results, case.vars)
        serialized_call = encode_canonical_json(
            [call.name, call.arguments, self._config["tools"].get(call.name)]
        )
        key = self._cache.compute_key(serialized_call, f"tool {call_id}")
        if self._offline:
            if entry := await self._cache.get(key):
                return entry.response.output
            message = (
                f"the result of the tool {call.name!r} is not in the cache, and --cache-only runs no tool"
            )
            raise ProviderError("blocked", message)
        try:
            async with self._thread_limiter.hold_slot(), asyncio.timeout(self._timeout_s):
                result = await self._toolbox.execute_call(call, case.tool_results, case.vars)
        except TimeoutError:
            raise UserFunctionError(
                f"{call.name} did not return within {self._timeout_s:g} s (timeout_s)"
            ) from None
        self._cache.put(key, CachedResponse(Response(result), None))
        return result
