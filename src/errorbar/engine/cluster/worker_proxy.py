"""The Dask task on each worker, which starts the worker process and forwards its bytes.

Each run has a new worker process. A Dask worker that imported the user's code itself would keep a stale
version of it, and would miss its heartbeats while that code held the GIL.

Dask reruns a task when it loses its worker. That repeats no trial, as a new process starts with none.
"""

# mypy: allow-untyped-calls

import contextlib
import socket
import subprocess
import sys
import threading

import distributed

END_OF_STREAM = b""
"""The last item in a queue."""

_CHUNK_BYTES = 2**20
_POLL_INTERVAL_S = 0.2
_TEARDOWN_TIMEOUT_S = 300


def run_proxy(worker_module: str, inbox_name: str, outbox_name: str) -> int | None:
    """Run `worker_module`, and connect it to the Dask queues `inbox_name` and `outbox_name`.

    Return its exit code, or `None` if it received a stop request.
    """
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    # This task only waits, so it frees the worker's thread for other tasks and runs.
    distributed.secede()
    inbox, outbox = distributed.Queue(inbox_name), distributed.Queue(outbox_name)
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        command = [sys.executable, "-P", "-m", worker_module, str(child_socket.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[child_socket.fileno()])
    input_thread = threading.Thread(target=_forward_to_process, args=(inbox, parent_socket), daemon=True)
    output_thread = threading.Thread(target=_forward_from_process, args=(parent_socket, outbox), daemon=True)
    with parent_socket:
        input_thread.start()
        output_thread.start()
        # The task is cancelled when its client disconnects.
        while input_thread.is_alive() and process.poll() is None and task.state != "cancelled":
            if worker.status in (distributed.Status.closing, distributed.Status.closed):
                break
            input_thread.join(_POLL_INTERVAL_S)
        exit_code = process.poll()
        _shut_down_socket(parent_socket, socket.SHUT_WR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TEARDOWN_TIMEOUT_S)
        process.kill()
        # A child of the worker process could hold the other end open.
        _shut_down_socket(parent_socket, socket.SHUT_RD)
        output_thread.join()
    for queue in (inbox, outbox):
        with contextlib.suppress(Exception):
            queue.put(END_OF_STREAM)
            queue.close()
    # The process may already have been exiting.
    final_exit_code = process.wait()
    return (final_exit_code or None) if exit_code is None else exit_code


def _shut_down_socket(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _forward_to_process(inbox: distributed.Queue, connection: socket.socket) -> None:
    # On any failure of the scheduler or the process, the end of this thread stops the proxy.
    with contextlib.suppress(Exception):
        while chunk := inbox.get():
            connection.sendall(chunk)


def _forward_from_process(connection: socket.socket, outbox: distributed.Queue) -> None:
    with contextlib.suppress(Exception):
        while chunk := connection.recv(_CHUNK_BYTES):
            outbox.put(chunk)
    _shut_down_socket(connection, socket.SHUT_WR)
