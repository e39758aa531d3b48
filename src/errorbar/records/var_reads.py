"""Track which vars user code reads, so that editing any other var keeps a case paired with its baseline."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from copy import deepcopy
from typing import Any


class VarReads:
    """The names of the vars that user code read during one trial."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.reads_all = False

    def get_names(self) -> tuple[str, ...] | None:
        """Return the sorted names, or `None` if any var may have been read."""
        return None if self.reads_all else tuple(sorted(self.names))


current_var_reads: ContextVar[VarReads] = ContextVar("current_var_reads")


def copy_tracked(variables: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy for user code. Reads of it count toward the current trial, if there is one."""
    reads = current_var_reads.get(None)
    return deepcopy(variables) if reads is None else _TrackedVars(deepcopy(variables), reads)


def _track_key(method: Callable[..., Any]) -> Any:
    def call_tracked(self: _TrackedVars, key: object, *arguments: Any) -> Any:
        if isinstance(key, str):
            self.reads.names.add(key)
        return method(self, key, *arguments)

    return call_tracked


def _track_all(method: Callable[..., Any]) -> Any:
    def call_tracked(self: _TrackedVars, *arguments: Any) -> Any:
        self.reads.reads_all = True
        return method(self, *arguments)

    return call_tracked


class _TrackedVars(dict[str, Any]):
    """A dict that records key reads.

    C extensions can bypass these methods. A case is then compared even though a var that it read was edited.
    """

    def __init__(self, variables: Iterable[Any] = (), reads: VarReads | None = None) -> None:
        super().__init__(variables)
        self.reads = reads or VarReads()

    __getitem__ = _track_key(dict.__getitem__)
    __contains__ = _track_key(dict.__contains__)
    get = _track_key(dict.get)
    pop = _track_key(dict.pop)
    setdefault = _track_key(dict.setdefault)
    __iter__ = _track_all(dict.__iter__)
    __reversed__ = _track_all(dict.__reversed__)
    __repr__ = _track_all(dict.__repr__)
    __eq__ = _track_all(dict.__eq__)
    __or__ = _track_all(dict.__or__)
    __ror__ = _track_all(dict.__ror__)
    copy = _track_all(dict.copy)
    items = _track_all(dict.items)
    keys = _track_all(dict.keys)
    values = _track_all(dict.values)
    popitem = _track_all(dict.popitem)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copy and pickle as a plain dict."""
        return dict, (list(self.items()),)
