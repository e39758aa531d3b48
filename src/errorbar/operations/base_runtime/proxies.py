"""The variant, provider and tools through which the engine calls the base process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from errorbar.providers import Provider, ProviderError
from errorbar.providers.capture.recorder import get_current_recorder
from errorbar.providers.replay_session import current_replay
from errorbar.providers.response_parsing import encode_request
from errorbar.records.exchange import Request, Response
from errorbar.records.var_reads import current_var_reads
from errorbar.suite import Case, ConfiguredSystem, ToolRegistry, Variant
from errorbar.user_code import UserFunction

if TYPE_CHECKING:
    from errorbar.operations.base_runtime.process import BaseProcess
    from errorbar.operations.base_runtime.protocol import SendResult, SystemDescription

_WORKSPACE_ID: ContextVar[int | None] = ContextVar("base_workspace_id", default=None)


class BaseVariant(Variant, frozen=True, kw_only=True):
    """A variant of the base, which gets the vars of head's cases under the names that it knows."""

    vars_by_case: Mapping[str, dict[str, Any]]
    input_var_names: frozenset[str]
    """The var names in the base's own cases."""

    def build_request(self, case: Case, trial: int, run_seed: int | None) -> Request:
        variables = self.vars_by_case.get(case.id, case.vars)
        # With no prompt, a single var is the input, so a var that head added must not count.
        known_vars = {name: value for name, value in variables.items() if name in self.input_var_names}
        prompt_vars = known_vars if known_vars and not self.prompt.templates else variables
        return replace(
            super().build_request(replace(case, vars=prompt_vars), trial, run_seed), vars=variables
        )


class UncachedSystem(ConfiguredSystem, frozen=True, kw_only=True):
    """A system whose every trial is a fresh call."""

    @property
    def cacheable(self) -> bool:
        return False


class BaseProvider(Provider, kw_only=True):
    """Forwards each call to the provider with the same id in the base process."""

    @classmethod
    def connect(cls, description: SystemDescription, process: BaseProcess) -> Self:
        provider = cls(**description.settings)
        provider._attach(description, process)
        return provider

    def _attach(self, description: SystemDescription, process: BaseProcess) -> None:
        self._description, self._process = description, process
        self.has_answered = False
        self.last_error: str | None = None
        vars(self).update(is_model=description.is_model, isolation=description.isolation)

    def may_read_any_var(self) -> bool:
        return self._description.may_read_any_var

    def get_limit_setting_name(self) -> str:
        return self._description.limit_setting_name

    def prepare(self, request: Request) -> bytes:
        return encode_request(request)

    @contextlib.asynccontextmanager
    async def open_workspace(self, request: Request, prepared: bytes) -> AsyncIterator[None]:
        if not self._description.has_workspace:
            yield
            return
        workspace_id = self._process.create_call_id()
        try:
            await self._process.call("open", self.id, request, call_id=workspace_id)
            _WORKSPACE_ID.set(workspace_id)
            yield
        except BaseException:
            # A teardown failure must not mask the trial's exception.
            with contextlib.suppress(ProviderError):
                await asyncio.shield(self._process.call("close", workspace_id))
            raise
        finally:
            _WORKSPACE_ID.set(None)
        await asyncio.shield(self._process.call("close", workspace_id))

    async def send(self, request: Request, prepared: bytes) -> Response:
        session = current_replay.get()
        try:
            reply: SendResult = await self._process.call(
                "send", self.id, request, session is not None, _WORKSPACE_ID.get()
            )
            if session:
                session.add_calls(reply.recorded_calls)
            if recorder := get_current_recorder():
                recorder.recording += reply.recording
            if isinstance(reply.response, ProviderError):
                raise reply.response
        except ProviderError as error:
            self.last_error = str(error)
            _record_var_reads(None)
            raise
        except asyncio.CancelledError:
            self.last_error = self.last_error or f"no answer within {self.timeout_s:g} s (timeout_s)"
            _record_var_reads(None)
            raise
        self.has_answered = True
        _record_var_reads(reply.read_names)
        return reply.response


def _record_var_reads(names: Iterable[str] | None) -> None:
    if reads := current_var_reads.get(None):
        reads.names.update(names or ())
        reads.reads_all |= names is None


class BaseToolFunction(UserFunction):
    """Forwards each call to the function of the tool `name` in the base process."""

    process: BaseProcess

    def __init__(self, name: str, code_digest: str) -> None:
        self._name, self._code_digest = name, code_digest

    def compute_code_digest(self) -> str:
        return self._code_digest

    async def __call__(self, argument: object) -> Any:
        return await self.process.call("tool", self._name, argument)


class BaseToolRegistry(ToolRegistry):
    """A picklable copy of the base's tools, which accepts cases that name a tool that only head has."""

    def __init__(self, registry: ToolRegistry) -> None:
        vars(self).update(vars(registry))
        self._results = self._results | {
            name: BaseToolFunction(name, function.compute_code_digest())
            for name, function in registry.get_functions().items()
        }

    def connect(self, process: BaseProcess) -> None:
        for function in self._results.values():
            if isinstance(function, BaseToolFunction):
                function.process = process

    def validate_case(
        self, case_results: Mapping[str, Any], variables: Mapping[str, Any], expected_tools: Iterable[str]
    ) -> None:
        known_results = {name: result for name, result in case_results.items() if name in self._tools}
        unanswered_names = sorted(self._tools.keys() - self._results.keys() - case_results.keys())
        if unanswered_names and len(known_results) < len(case_results):
            raise ValueError(
                f"the case has a result for a tool that the base lacks, and none for the base's tool "
                f"{unanswered_names[0]!r}, so the base could not finish it."
            )
        super().validate_case(known_results, variables, ())
