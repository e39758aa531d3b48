"""The client side of Dask: maintain a connection to each worker as workers join and leave."""

# mypy: allow-untyped-calls
import asyncio
import contextlib
import itertools
import logging
import operator
import pkgutil
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import dask
import distributed
import msgspec
from dask.task_spec import Task
from dask.utils import parse_timedelta
from distributed.utils import silence_logging_cmgr

from errorbar.engine.cluster.protocol import (
    Envelope,
    EnvelopeDecoder,
    HandshakeMessage,
    LoadSuite,
    SuiteLoaded,
    TrialFinished,
)
from errorbar.engine.cluster.worker_proxy import END_OF_STREAM
from errorbar.errors import InputError, StoreError

# Imported by the task itself. A worker that cannot unpickle a task shuts down, with all of its tasks.
_PROXY_TASK = Task(None, pkgutil.resolve_name, "errorbar.engine.cluster.worker_proxy:run_proxy")
# The exit codes of a worker process whose Dask worker is shutting down.
_SHUTDOWN_EXIT_CODES = (None, -signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)
_DRAIN_TIMEOUT_S = 3

_EnvelopeHandler = Callable[["WorkerConnection", Envelope], None]


class WorkerConnection:
    """The connection to one worker process. Envelopes queued during a send form the next batch."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.has_handshake = self.is_ready = False
        self.loss_reason: str | None = None
        self.crashed = False
        """The process exited while its Dask worker kept running, which user code can cause."""
        self.inboxes: dict[int, asyncio.Queue[Envelope | None]] = {}
        """Keyed by trial id. An item of `None` signals that the worker is lost."""
        self.outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self.closed = asyncio.Event()
        self._trial_ids = itertools.count(1)

    def send(self, envelope: Envelope) -> None:
        self.outgoing.put_nowait(envelope.encode())

    @contextlib.contextmanager
    def register_trial(self) -> Iterator[int]:
        self.inboxes[trial_id := next(self._trial_ids)] = asyncio.Queue()
        try:
            yield trial_id
        finally:
            del self.inboxes[trial_id]

    def mark_lost(self, reason: str) -> None:
        """Record `reason`, notify the running trials, and ignore any later message from this worker."""
        if self.loss_reason is None:
            self.loss_reason = reason
            self.closed.set()
            for inbox in self.inboxes.values():
                inbox.put_nowait(None)

    async def exchange_messages(
        self, client: Any, worker_module: str, handle_envelope: _EnvelopeHandler
    ) -> None:
        """Start the worker process, and forward envelopes in both directions until it is lost."""
        name = f"errorbar-{uuid.uuid4().hex}"
        inbox, outbox = (distributed.Queue(f"{name}-{direction}", client) for direction in ("in", "out"))
        await inbox
        await outbox
        # Named workers are a strict restriction, so Dask neither moves the task nor lets it be stolen.
        task = client.submit(
            operator.call,
            _PROXY_TASK,
            worker_module,
            inbox.name,
            outbox.name,
            key=name,
            workers=[self.address],
        )
        async with asyncio.TaskGroup() as group:
            read_task = group.create_task(self._read_envelopes(outbox, handle_envelope))
            other_tasks = [
                group.create_task(self._write_batches(inbox)),
                group.create_task(self._wait_for_exit(task, read_task)),
            ]
            await self.closed.wait()
            for pending_task in (read_task, *other_tasks):
                pending_task.cancel()
        task.release()
        for queue in (inbox, outbox):
            await queue.put(END_OF_STREAM)
            queue.close()

    async def _read_envelopes(self, outbox: Any, handle_envelope: _EnvelopeHandler) -> None:
        decoder = EnvelopeDecoder()
        while chunk := await outbox.get():
            try:
                envelopes = decoder.feed(chunk)
            except msgspec.DecodeError:
                self.mark_lost("its message cannot be decoded by this version of errorbar")
                return
            for envelope in envelopes:
                if not self.loss_reason:
                    handle_envelope(self, envelope)

    async def _write_batches(self, inbox: Any) -> None:
        while True:
            batch = [await self.outgoing.get()]
            batch += [self.outgoing.get_nowait() for _ in range(self.outgoing.qsize())]
            if END_OF_STREAM in batch:
                await inbox.put(END_OF_STREAM)
                return
            await inbox.put(b"".join(batch))

    async def _wait_for_exit(self, task: Any, read_task: asyncio.Task[None]) -> None:
        try:
            exit_code = await task
        except Exception as error:
            hint = "" if self.is_ready else ". Every worker needs this errorbar installed."
            self.mark_lost(f"{type(error).__name__}: {error}{hint}")
        else:
            # Its last messages may hold a finished trial, or the reason for its exit.
            await asyncio.wait([read_task], timeout=_DRAIN_TIMEOUT_S)
            self.crashed = self.loss_reason is None and exit_code not in _SHUTDOWN_EXIT_CODES
            exit_description = "was stopped" if exit_code is None else f"ended with code {exit_code}"
            self.mark_lost(f"errorbar's process {exit_description}; see the worker's log")


_POLL_INTERVAL_S = 0.25
_CLOSE_TIMEOUT_S = 3
# Each worker's queue keeps one connection to the scheduler waiting.
_MAX_CONNECTIONS = 100_000


class ClusterError(StoreError):
    """The cluster can run no more trials."""


class WorkerPool:
    """The connections to a Dask cluster's workers, updated as workers join and leave."""

    def __init__(
        self,
        address: str,
        worker_module: str,
        version: str,
        load_message: LoadSuite,
        on_notice: Callable[[str], None],
    ) -> None:
        self._address, self._worker_module, self._version, self._load_message = (
            address,
            worker_module,
            version,
            load_message,
        )
        self._on_notice = on_notice
        self._timeout_s: float = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._client: Any = None
        self._workers: dict[str, WorkerConnection] = {}
        self._rejection_reasons: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._poll_task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._failure_reason: str | None = None
        self._running = False
        self.base_failure: str | None = None
        """The first failure of a worker's base process, which invalidates a run against git."""

    @property
    def ready_workers(self) -> list[WorkerConnection]:
        return [worker for worker in self._workers.values() if worker.is_ready and not worker.loss_reason]

    async def connect(self) -> None:
        """Wait for the current workers to load the suite. Raise `InputError` if none exists or one fails."""
        try:
            self._client = distributed.Client(
                self._address,
                asynchronous=True,
                set_as_default=False,
                name="errorbar",
                connection_limit=_MAX_CONNECTIONS,
            )
            await asyncio.wait_for(self._client, self._timeout_s + 1)
        except Exception as error:
            # Dask can raise any exception if another service listens at the address.
            reason = str(error) or f"no answer within {self._timeout_s:g} s"
            raise InputError(
                f"--scheduler: cannot reach a Dask scheduler at {self._address}: {reason}"
            ) from None
        self._poll_task = asyncio.create_task(self._poll_workers())
        deadline = time.monotonic() + self._timeout_s
        while True:
            for address, reason in self._rejection_reasons.items():
                raise InputError(f"--scheduler: the worker {address} cannot run this suite: {reason}")
            if self._failure_reason:
                raise InputError(f"--scheduler: {self._failure_reason}")
            # A worker that is busy with other tasks is accepted or rejected when it runs the proxy task.
            if self.ready_workers and (
                len(self.ready_workers) == len(self._workers) or time.monotonic() > deadline
            ):
                self._running = True
                return
            await self._wait_for_change()

    async def select_worker(self) -> WorkerConnection:
        while not self._failure_reason:
            if ready_workers := self.ready_workers:
                return min(ready_workers, key=lambda worker: len(worker.inboxes))
            await self._wait_for_change()
        raise ClusterError(
            f"{self._failure_reason} There is no verdict. Finished trials are saved for --resume."
        )

    async def stop(self) -> None:
        """Cancel the running trials, wait for their teardowns, and close the Dask client."""
        self._running = False
        if self._poll_task:
            self._poll_task.cancel()
        for worker in self._workers.values():
            worker.outgoing.put_nowait(END_OF_STREAM)
            if not worker.is_ready:
                worker.mark_lost("the run has ended")
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._timeout_s)
        for task in self._tasks:
            task.cancel()
        client, self._client = self._client, None
        if client:
            # Dask logs a traceback when it is closed while it reconnects to a lost scheduler.
            with contextlib.suppress(Exception), silence_logging_cmgr(logging.CRITICAL):
                await asyncio.wait_for(client.close(), _CLOSE_TIMEOUT_S)

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _mark_failed(self, reason: str) -> None:
        self._failure_reason = self._failure_reason or reason
        for worker in self._workers.values():
            worker.mark_lost(reason)
        self._changed.set()

    def _handle_scheduler_loss(self) -> None:
        self._mark_failed(f"the scheduler at {self._address} stopped answering.")

    async def _poll_workers(self) -> None:
        idle_s = 0.0
        while not self._failure_reason:
            try:
                thread_counts = await asyncio.wait_for(self._client.nthreads(), self._timeout_s)
            except Exception:
                self._handle_scheduler_loss()
                return
            for address in self._workers.keys() - thread_counts.keys():
                self._workers[address].mark_lost("it left the cluster")
            for address in thread_counts.keys() - self._workers.keys() - self._rejection_reasons.keys():
                self._workers[address] = worker = WorkerConnection(address)
                self._tasks.add(task := asyncio.create_task(self._supervise_worker(worker)))
                task.add_done_callback(self._tasks.discard)
            # Counted in polls, so that time for which the client was busy does not count toward the timeout.
            idle_s = (
                0
                if any(connection.has_handshake for connection in self._workers.values())
                else idle_s + _POLL_INTERVAL_S
            )
            if idle_s > self._timeout_s:
                subject = "available, compatible worker" if thread_counts else "worker"
                self._mark_failed(
                    f"the scheduler at {self._address} has had no {subject} "
                    f"for {self._timeout_s:g} s. Start some with 'dask worker {self._address}'."
                )
            self._changed.set()
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _supervise_worker(self, worker: WorkerConnection) -> None:
        """Run the connection to `worker` until it closes, then remove it and report the reason."""
        try:
            await worker.exchange_messages(self._client, self._worker_module, self._handle_envelope)
        except Exception:
            # A batch may have been lost, so this scheduler can no longer be used.
            self._handle_scheduler_loss()
        finally:
            del self._workers[worker.address]
            self._changed.set()
        if self._failure_reason:
            return
        if not worker.is_ready and worker.loss_reason != "it left the cluster":
            self._rejection_reasons[worker.address] = reason = worker.loss_reason or ""
            if self._running:
                self._on_notice(f"Not using the worker {worker.address}: {reason}")
        elif self._running:
            self._on_notice(f"Lost the worker {worker.address}: {worker.loss_reason}.")

    def _handle_envelope(self, worker: WorkerConnection, envelope: Envelope) -> None:
        if isinstance(envelope.message, TrialFinished) and (failure := envelope.message.base_failure):
            self.base_failure = self.base_failure or f"on the worker {worker.address}, {failure}"
        match envelope.message:
            case HandshakeMessage() if worker.has_handshake:
                worker.mark_lost("it was restarted")
            case HandshakeMessage(version) if version != self._version:
                worker.mark_lost(
                    f"it has errorbar {version}, and this is {self._version}. Install the same one."
                )
            case HandshakeMessage():
                worker.has_handshake = True
                worker.send(Envelope(self._load_message))
            case SuiteLoaded(None):
                worker.is_ready = True
                self._changed.set()
            case SuiteLoaded(str(load_error)):
                worker.mark_lost(load_error)
            case _ if inbox := worker.inboxes.get(envelope.trial_id):
                inbox.put_nowait(envelope)
