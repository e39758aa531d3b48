"""The entry point of a Dask worker's subprocess. Its argument is the client socket's file descriptor."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis.formatting import format_name_list
from errorbar.engine.cluster.protocol import (
    Envelope,
    EnvelopeDecoder,
    HandshakeMessage,
    LoadSuite,
    SuiteLoaded,
)
from errorbar.engine.cluster.worker_process import TrialWorker
from errorbar.engine.schedule import create_loop_runner
from errorbar.errors import InputError
from errorbar.operations.cluster import compute_exact_version, compute_worker_fingerprint
from errorbar.operations.git_gate import add_base_variants
from errorbar.operations.preparation import check_credentials, prepare_run
from errorbar.suite.secrets import SecretRegistry
lazy from errorbar.operations.worker_base import open_worker_base

WORKER_DIRECTORY_VARIABLE = "ERRORBAR_WORKER_DIR"


async def _read_envelopes(stream: asyncio.StreamReader) -> AsyncIterator[Envelope]:
    reader = EnvelopeDecoder()
    with contextlib.suppress(ConnectionError):
        while chunk := await stream.read(2**20):
            for envelope in reader.feed(chunk):
                yield envelope


def _create_worker_process(
    load_request: LoadSuite, send: Callable[[Envelope], None], exit_stack: contextlib.ExitStack
) -> TrialWorker:
    working_directory = Path(
        os.environ.get(WORKER_DIRECTORY_VARIABLE) or load_request.working_directory
    ).absolute()
    if not (working_directory / load_request.suite).is_file():
        raise InputError(
            f"the worker has no {working_directory / load_request.suite}. "
            f"Give it a copy of {load_request.working_directory}, at that path "
            f"or at the one in its {WORKER_DIRECTORY_VARIABLE}."
        )
    os.chdir(working_directory)
    run_context = prepare_run(working_directory / load_request.suite, load_request.options)
    head_suite, base = replace(run_context.suite, seed=load_request.seed), None
    if load_request.base_commit:
        base = exit_stack.enter_context(
            open_worker_base(head_suite, run_context.options, load_request.base_commit)
        )
    suite = add_base_variants(head_suite, base)
    fingerprint = compute_worker_fingerprint(suite, load_request.files)
    if mismatches := [
        name
        for name in load_request.digests | fingerprint
        if load_request.digests.get(name) != fingerprint.get(name)
    ]:
        raise InputError(
            f"the worker differs in {format_name_list(mismatches, 5)}, "
            "so its results would be of another system. "
            "Give it the same files, and the same values of the variables that are not secrets."
        )
    if load_request.options.cache != "only":
        check_credentials(head_suite)
    return TrialWorker(suite, load_request.options, send, base.iter_failures().__next__ if base else None)


def main(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    with create_loop_runner() as loop, contextlib.ExitStack() as exit_stack:
        stream_reader, stream_writer = loop.run(asyncio.open_connection(sock=connection))
        envelopes = _read_envelopes(stream_reader)

        def send_envelope(envelope: Envelope) -> None:
            if not stream_writer.is_closing():
                stream_writer.write(envelope.encode())

        async def send_and_receive(message: HandshakeMessage | SuiteLoaded) -> Envelope | None:
            send_envelope(Envelope(message))
            return await anext(envelopes, None)

        first_envelope = loop.run(send_and_receive(HandshakeMessage(compute_exact_version())))
        if first_envelope is None or not isinstance(first_envelope.message, LoadSuite):
            return
        try:
            # Load outside the event loop, as in a local run: user code may start its own loop on import.
            worker_process = _create_worker_process(first_envelope.message, send_envelope, exit_stack)
        except InputError as error:
            loop.run(send_and_receive(SuiteLoaded(SecretRegistry(os.environ).redact_excerpt(str(error)))))
            return
        send_envelope(Envelope(SuiteLoaded()))
        loop.run(worker_process.serve(envelopes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
