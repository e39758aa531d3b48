"""Run a command, and record each of head's files that it or a descendant opens, in any language.

The arguments are the path of the configuration, then the command. A seccomp filter reports each `open` and
`execve` to this process (see seccomp_unotify(2)). If the kernel refuses it, the command is not traced.
"""

# ruff: noqa: PTH113, PTH115, PTH123 (importing pathlib slows every start)

import ctypes
import fcntl
import marshal
import os
import socket
import struct
import sys
import threading

SYSCALLS = {
    # The audit architecture, the number of `seccomp`, and the index of the path argument of each traced call.
    "x86_64": (0xC000003E, 317, {2: 0, 59: 0, 257: 1, 437: 1}),
    "aarch64": (0xC00000B7, 277, {221: 0, 56: 1, 437: 1}),
}
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _FLAG_NEW_LISTENER, _FLAG_CONTINUE = 38, 1, 8, 1
_BPF_LOAD, _BPF_JUMP_IF_EQUAL, _BPF_RETURN = 0x20, 0x15, 0x06
_RETURN_ALLOW, _RETURN_USER_NOTIF = 0x7FFF0000, 0x7FC00000
_IOCTL_RECV, _IOCTL_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_AT_FDCWD, _PATH_MAX = -100, 4096


def _install_filter() -> int:
    """Filter this process and its future children. Return the listener's descriptor, or -1."""
    architecture, seccomp_number, path_indices = SYSCALLS[os.uname().machine]
    count = len(path_indices)
    instructions = [
        (_BPF_LOAD, 0, 0, 4),
        (_BPF_JUMP_IF_EQUAL, 0, count + 1, architecture),
        (_BPF_LOAD, 0, 0, 0),
        *((_BPF_JUMP_IF_EQUAL, count - index, 0, number) for index, number in enumerate(path_indices)),
        (_BPF_RETURN, 0, 0, _RETURN_ALLOW),
        (_BPF_RETURN, 0, 0, _RETURN_USER_NOTIF),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    return int(
        libc.syscall(*map(ctypes.c_long, (seccomp_number, _SET_MODE_FILTER, _FLAG_NEW_LISTENER)), program)
    )


def _resolve_path(pid: int, directory_descriptor: int, address: int) -> str:
    """Return the real path that the string at `address` in the process `pid` refers to."""
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
    finally:
        os.close(memory)
    if not path.startswith("/"):
        directory = "cwd" if directory_descriptor == _AT_FDCWD else f"fd/{directory_descriptor}"
        path = f"/proc/{pid}/{directory}/{path}"
    try:
        descriptor = os.open(path, os.O_PATH)
    except FileNotFoundError:
        return os.path.realpath(path)
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


class _Tracer:
    def __init__(self, config_path: str) -> None:
        with open(config_path, "rb") as file:
            config = marshal.load(file)
        self._prefix: str = config["head_root"] + "/"
        self._shared_prefixes = tuple(f"{directory}/" for directory in config["shared_directories"])
        self._changed_names: set[str] = config["changed_names"]
        self._unchanged_names: set[str] = config["unchanged_names"]
        self._violations_path: str = config["violations_path"]

    def _is_violation(self, path: str) -> bool:
        if not path.startswith(self._prefix) or f"{path}/".startswith(self._shared_prefixes):
            return False
        name = path.removeprefix(self._prefix)
        return name in self._changed_names or (name not in self._unchanged_names and os.path.isfile(path))

    def handle_notification(self, listener: int, path_indices: dict[int, int]) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _IOCTL_RECV, notification)
        notification_id, pid, number, *arguments = _NOTIFICATION.unpack(notification)
        try:
            index = path_indices[number]
            path = _resolve_path(
                pid, ctypes.c_int(arguments[0]).value if index else _AT_FDCWD, arguments[index]
            )
            if self._is_violation(path):
                with open(self._violations_path, "ab") as violations:
                    violations.write(os.fsencode(path) + b"\n")
        finally:
            fcntl.ioctl(listener, _IOCTL_SEND, _RESPONSE.pack(notification_id, 0, 0, _FLAG_CONTINUE))


def _start_command(argv: list[str]) -> tuple[int, list[int]]:
    """Start `argv`. Return its pid and its filter's listener, which is absent if the kernel refused it."""
    connection, child_connection = socket.socketpair()
    if (pid := os.fork()) == 0:
        if (listener := _install_filter()) >= 0:
            # `socket.send_fds` imports a module, and an `open` blocks until the tracer has the listener.
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))
            child_connection.sendmsg([b"\0"], [rights])
        os.execv(argv[0], argv)
    child_connection.close()
    with connection:
        return pid, socket.recv_fds(connection, 1, 1)[1]


def main(config_path: str, argv: list[str]) -> None:
    tracer = _Tracer(config_path)
    pid, listeners = _start_command(argv)
    # The peer of an inherited socket must see its end when the command exits.
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *listeners}:  # noqa: PTH208
        os.closerange(descriptor, descriptor + 1)
    threading.Thread(target=lambda: os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))).start()
    path_indices = SYSCALLS[os.uname().machine][2]
    while listeners:
        try:  # noqa: SIM105
            tracer.handle_notification(listeners[0], path_indices)
        except OSError, OverflowError:
            pass  # The caller was interrupted, or its path is invalid.


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
