"""The messages between errorbar and the base process. Both run the same code, so they are pickled."""

import contextlib
import pickle
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from errorbar.operations.base_runtime.checkout import TreeMapping
from errorbar.provider_errors import ProviderError
from errorbar.providers.capture.recorder import Recording
from errorbar.records.exchange import Response
from errorbar.records.replay import RecordedCall
from errorbar.records.run import VariantInfo
from errorbar.records.settings import RunOptions
from errorbar.suite import Case, ToolRegistry
from errorbar.suite.outline import SuiteOutline
from errorbar.suite.prompts import PromptTemplate
from errorbar.suite.spec import SuiteSpec


class VariantKey(Struct, frozen=True):
    name: str
    provider_id: str
    prompt_id: str


class LoadRequest(Struct, frozen=True, kw_only=True):
    """Asks for the base's counterparts of `head_variants`, validated against head's `cases`."""

    suite_path: Path
    spec: SuiteSpec | None
    """The definition of the system, if it is not the content of `suite_path`."""
    options: RunOptions
    mapping: TreeMapping
    overlay_prefixes: dict[str, str]
    """The prefix of each overlay, by that of its original environment."""
    guard_directory: Path
    import_paths: list[str]
    head_variants: list[VariantKey]
    cases: list[Case]
    """Head's cases, without their checks."""
    selected_case_ids: frozenset[str]

    def restore_paths(self, text: str) -> str:
        """Return `text` with head's paths for the base's temporary ones, which differ in each run."""
        for original, prefix in self.overlay_prefixes.items():
            text = text.replace(prefix, original)
        text = text.replace(f"{self.guard_directory}:", "")
        return text.replace(str(self.mapping.base_root), str(self.mapping.head_root))


class SystemDescription(Struct, frozen=True, kw_only=True):
    """A provider that is loaded in the base process."""

    config: dict[str, Any]
    harness: dict[str, Any]
    settings: dict[str, Any]
    """The fields of `Provider` that the engine reads."""
    is_model: bool
    isolation: str
    may_read_any_var: bool
    has_workspace: bool
    limit_setting_name: str


class VariantDescription(Struct, frozen=True):
    info: VariantInfo
    provider_id: str
    prompt: PromptTemplate


class LoadResult(Struct, frozen=True, kw_only=True):
    systems: dict[str, SystemDescription]
    variants: dict[str, VariantDescription]
    """By the name of head's variant."""
    tool_registry: ToolRegistry
    vars_by_case: dict[str, dict[str, Any]]
    """The vars that the base gets, for each case where they differ from head's."""
    input_var_names: frozenset[str]
    notes: list[str]
    outline: SuiteOutline | None


class SendResult(Struct, frozen=True):
    response: Response | ProviderError
    read_names: tuple[str, ...] | None
    """The vars that user code read, or `None` if it may have read any."""
    recorded_calls: tuple[RecordedCall, ...]
    recording: Recording


Operation = Literal["load", "send", "open", "close", "tool", "cancel"]


class Call(Struct, frozen=True):
    """A request to the base process. `close` and `cancel` have the id of the call that they end."""

    id: int
    operation: Operation
    arguments: tuple[Any, ...] = ()


class Reply(Struct, frozen=True):
    id: int
    value: Any
    """The result, or the exception to raise."""
    secrets: list[str]
    """The secrets that the base process has found since its last reply."""


class Channel:
    """One end of the socket between the two processes."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def send_message(self, message: Call | Reply) -> None:
        """Send `message`. If the peer has exited, the receiver of this end finds that out."""
        content = pickle.dumps(message)
        with self._lock, contextlib.suppress(OSError):
            self._connection.sendall(content)

    def iter_messages(self) -> Iterator[Any]:
        with (
            contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
            self._connection.makefile("rb") as stream,
        ):
            while True:
                yield pickle.load(stream)
