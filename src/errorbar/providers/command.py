"""The provider that runs a program for each trial, with its working directory, setup and teardown."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from errorbar.processes import process, reaper
from errorbar.processes.cleanup import remove_directory
from errorbar.processes.process import CommandLine
from errorbar.processes.resources import Resources
from errorbar.provider_errors import ProviderError, format_error_excerpt
from errorbar.providers.base import PositiveSeconds, Provider
from errorbar.providers.capture.proxy import open_proxy
from errorbar.providers.capture.proxy_policy import plan_proxy, suggest_export_command
from errorbar.providers.credentials import extract_credentials, remove_credentials
from errorbar.providers.response_parsing import encode_request, parse_response_fields
from errorbar.records.exchange import Request, Response
from errorbar.user_code import UserFunctionError, run_in_thread


class LifecycleCommand(Struct, frozen=True):
    """A `setup` or `teardown` command, with its timeout."""

    setting: str
    program: CommandLine
    timeout_s: float


class WorkspaceConfig(Struct, frozen=True, kw_only=True):
    """The working directory, environment, setup and teardown that each trial of a command uses."""

    suite_directory: Path
    in_scratch: bool
    env: Mapping[str, str]
    keeps_tmpdir: bool
    setup: LifecycleCommand | None
    teardown: LifecycleCommand | None

    @contextlib.asynccontextmanager
    async def open(self, stdin: bytes) -> AsyncIterator[process.ExecutionContext]:
        exit_stack = contextlib.AsyncExitStack()
        try:
            context = self._build_context(_create_scratch_directory(exit_stack))
            # Processes that setup starts, such as a server, keep running until teardown has finished.
            processes = exit_stack.enter_context(contextlib.ExitStack())
            if self.teardown:
                exit_stack.push_async_callback(
                    _run_lifecycle_command, self.teardown, stdin, context, processes
                )
            if self.setup:
                await _run_lifecycle_command(self.setup, stdin, context, processes)
            yield context
        except BaseException:
            # A teardown failure must not mask the trial's exception.
            with contextlib.suppress(ProviderError):
                await _close_uninterrupted(exit_stack)
            raise
        await _close_uninterrupted(exit_stack)

    def _build_context(self, scratch_directory: str) -> process.ExecutionContext:
        env = {**self.env, "ERRORBAR_SCRATCH": scratch_directory, "ERRORBAR_SUITE": str(self.suite_directory)}
        if not self.keeps_tmpdir:
            env["TMPDIR"] = scratch_directory
        return process.ExecutionContext(
            Path(scratch_directory) if self.in_scratch else self.suite_directory, env
        )


def _create_scratch_directory(exit_stack: contextlib.AsyncExitStack) -> str:
    try:
        directory = tempfile.mkdtemp(prefix="errorbar-")
    except OSError as error:
        raise ProviderError("unavailable", f"cannot create a scratch directory: {error.strerror}") from None
    exit_stack.enter_context(reaper.register_cleanup(directory))
    exit_stack.push_async_callback(_remove_scratch_directory, directory)
    return directory


async def _remove_scratch_directory(directory: str) -> None:
    try:
        Path(directory).rmdir()  # noqa: ASYNC240
    except OSError:
        # Deleting a large directory on the event loop would add to the latency of other trials.
        with contextlib.suppress(UserFunctionError):
            await run_in_thread(remove_directory, directory)


async def _run_lifecycle_command(
    command: LifecycleCommand,
    stdin: bytes,
    context: process.ExecutionContext,
    processes: contextlib.ExitStack,
) -> None:
    """Run a setup or teardown `command`, and raise `ProviderError` if it fails.

    The error's kind is never `timeout` or `crash`, which a suite can count against the system under test.
    """
    try:
        async with asyncio.timeout(command.timeout_s):
            result = await process.run_keeping_children(command.program.argv, stdin, context, processes)
    except TimeoutError:
        reason = f"timed out after {command.timeout_s:g} s ({command.setting}_timeout_s)"
        raise ProviderError("unavailable", f"{command.setting} failed: {reason}") from None
    except ProviderError as error:
        raise ProviderError(error.fault, f"{command.setting} failed: {error}") from None
    if result.exit_code:
        raise ProviderError(
            "unavailable", f"{command.setting} failed: {command.program.name} {result.describe_exit()}"
        )


async def _close_uninterrupted(exit_stack: contextlib.AsyncExitStack) -> None:
    """Close `exit_stack`, deferring any cancellation until it has finished."""
    closing = asyncio.ensure_future(exit_stack.aclose())
    try:
        await asyncio.wait([closing])
    except asyncio.CancelledError:
        with contextlib.suppress(ProviderError):
            await closing
        raise
    closing.result()


class CommandProvider(Provider, kw_only=True):
    """A program that reads the request on stdin and writes its answer to stdout."""

    shorthand: ClassVar[str] = "command"
    isolation: ClassVar[str] = "own process and scratch folder"

    command: Annotated[
        str | list[str],
        Meta(description="The program and its arguments. Not run in a shell, and not a template."),
    ]
    env: Annotated[dict[str, str], Meta(description="Added to the program's environment.")] = msgspec.field(
        default_factory=dict
    )
    input: Annotated[
        Literal["json", "text"], Meta(description="Stdin is the request as JSON, or the prompt alone.")
    ] = "json"
    output: Annotated[
        Literal["text", "json"], Meta(description="Stdout is the answer, or a JSON object with `output`.")
    ] = "text"
    workdir: Annotated[
        Literal["suite", "scratch"], Meta(description="Run in the suite directory or a scratch directory.")
    ] = "suite"
    setup_command: Annotated[str | list[str] | None, Meta(description="Runs before each trial.")] = (
        msgspec.field(default=None, name="setup")
    )
    teardown: Annotated[
        str | list[str] | None, Meta(description="Runs after each trial, whatever its outcome.")
    ] = None
    setup_timeout_s: PositiveSeconds = 600
    teardown_timeout_s: PositiveSeconds = 60
    resources: Resources = Resources()

    def setup(self, suite_directory: Path, environ: Mapping[str, str]) -> None:
        if "\0" in "".join([*self.env, *self.env.values()]) or "=" in "".join(self.env):
            raise ValueError("env cannot contain NUL, and a variable name cannot contain '='.")
        self.resources.validate()
        self._suite_directory, self._env = suite_directory.absolute(), {**environ, **self.env}
        self._program = self._parse_command(self.command)
        self._proxy_plan = plan_proxy(self._program.original_argv, self._suite_directory, self._env)
        setup = self._build_lifecycle_command("setup", self.setup_command, self.setup_timeout_s)
        teardown = self._build_lifecycle_command("teardown", self.teardown, self.teardown_timeout_s)
        self._lifecycle_commands = {step.setting: step.program for step in (setup, teardown) if step}
        self._workspace_config = WorkspaceConfig(
            suite_directory=self._suite_directory,
            in_scratch=self.workdir == "scratch",
            env=self._env,
            keeps_tmpdir="TMPDIR" in self.env,
            setup=setup,
            teardown=teardown,
        )
        self._active_context: ContextVar[process.ExecutionContext | None] = ContextVar(
            "context", default=None
        )
        key_parts: list[object] = [
            self._program.original_argv,
            remove_credentials(self.env),
            self.input,
            self.output,
        ]
        if self._lifecycle_commands or self.resources.ceiling or self.workdir != "suite":
            commands = {
                setting: program.original_argv for setting, program in self._lifecycle_commands.items()
            }
            key_parts += [commands, self.resources.ceiling, self.workdir]
        self._key_prefix = msgspec.json.encode(key_parts, order="sorted") + b"\n"

    def _parse_command(self, command: str | list[str]) -> CommandLine:
        return CommandLine(
            command, self._suite_directory, self._env, use_absolute_paths=self.workdir == "scratch"
        )

    def _build_lifecycle_command(
        self, setting: str, command: str | list[str] | None, timeout_s: float
    ) -> LifecycleCommand | None:
        try:
            return (
                None
                if command is None
                else LifecycleCommand(setting, self._parse_command(command), timeout_s)
            )
        except ValueError as error:
            raise ValueError(f"{setting}: {error}") from None

    def resolved(self) -> dict[str, Any]:
        digests = {
            f"{setting}_source": program.digest for setting, program in self._lifecycle_commands.items()
        }
        return {
            name: digest for name, digest in ({"source": self._program.digest} | digests).items() if digest
        }

    def describe_harness(self) -> dict[str, Any]:
        limits = {
            "resource_floor": str(self.resources.floor),
            "resource_ceiling": str(self.resources.ceiling),
        }
        return super().describe_harness() | limits

    def get_notice(self) -> str | None:
        arguments = self._program.original_argv, self._suite_directory, self._env
        if not self.capture or not (command := suggest_export_command(*arguments)):
            return None
        return (
            f"The model calls of {self.id or self._program.name} are not counted or replayed. "
            f"To capture them, run '{command}', or with the URL that it uses instead. "
            "'capture: false' hides this."
        )

    def copy_with_minimum_resources(self) -> CommandProvider | None:
        if (resources := self.resources.lower_ceiling_to_floor()) is None:
            return None
        provider = msgspec.structs.replace(self, resources=resources)
        provider.setup(self._suite_directory, self._env)
        return provider

    def check_host(self) -> None:
        self.resources.validate_host()

    def credentials(self) -> list[str]:
        return extract_credentials(self.env)

    def prepare(self, request: Request) -> bytes:
        return self._key_prefix + encode_request(request)

    def _build_stdin(self, request: Request, prepared: bytes) -> bytes:
        return request.prompt.encode() if self.input == "text" else prepared[len(self._key_prefix) :] + b"\n"

    @contextlib.asynccontextmanager
    async def open_workspace(
        self, request: Request, prepared: bytes
    ) -> AsyncIterator[process.ExecutionContext]:
        if context := self._active_context.get():
            yield context
            return
        async with self._workspace_config.open(self._build_stdin(request, prepared)) as context:
            self._active_context.set(context)
            try:
                yield context
            finally:
                self._active_context.set(None)

    async def send(self, request: Request, prepared: bytes) -> Response:
        async with self.open_workspace(request, prepared) as context:
            return await self._run_program(self._program.argv, self._build_stdin(request, prepared), context)

    async def _run_program(
        self, argv: Sequence[str], stdin: bytes, context: process.ExecutionContext
    ) -> Response:
        async with open_proxy(self._proxy_plan, context.env) as proxy:
            context = msgspec.structs.replace(context, env=proxy.env)
            result = await process.run_process(argv, stdin, context, self.resources.ceiling)
        stdout, stderr = map(proxy.restore_urls, (result.stdout, result.stderr))
        return self._parse_result(process.ProcessResult(result.exit_code, stdout, stderr))

    def _parse_result(self, result: process.ProcessResult) -> Response:
        if result.exit_code:
            raise ProviderError("crash", f"{self._program.name} {result.describe_exit()}")
        if self.output == "text":
            return Response(re.sub(r"\r?\n\Z", "", result.stdout))
        try:
            return parse_response_fields(msgspec.json.decode(result.stdout, type=dict[str, Any]))
        except (ValueError, RecursionError) as error:
            message = f"stdout is not a response object ({error}): {format_error_excerpt(result.stdout)}"
            raise ProviderError("bad_reply", message) from None
