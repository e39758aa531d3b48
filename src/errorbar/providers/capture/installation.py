"""Patch each HTTP and concurrency library once it is imported. No library is imported for this."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from errorbar.providers.capture.recorder import UNATTRIBUTED

_PATCH_FUNCTIONS = {
    "httpx": "httpx_interceptor:patch_httpx",
    "httpx2": "httpx_interceptor:patch_httpx",
    "aiohttp": "aiohttp_interceptor:patch_aiohttp",
    "urllib3": "urllib3_interceptor:patch_urllib3",
    "ssl": "tls_settings:patch_ssl",
    "threading": "scope_propagation:patch_threading",
    "concurrent.futures": "scope_propagation:patch_future",
    "concurrent.futures.thread": "scope_propagation:patch_thread_pool_executor",
    "multiprocessing.pool": "scope_propagation:patch_multiprocessing_pool",
    "asyncio": "scope_propagation:patch_asyncio",
    "uvloop": "scope_propagation:patch_uvloop",
}


@contextlib.contextmanager
def intercept_calls() -> Iterator[None]:
    """Install the interceptors permanently, and count the calls of the block as unattributed."""
    _install_patches()
    was_counting, UNATTRIBUTED.is_counting = UNATTRIBUTED.is_counting, True
    try:
        yield
    finally:
        UNATTRIBUTED.is_counting = was_counting


def stop_counting_calls() -> None:
    """Ignore the calls outside of any recorder, until the next recorder opens."""
    UNATTRIBUTED.is_counting = False
    UNATTRIBUTED.take_calls()


@functools.cache
def _install_patches() -> None:
    sys.meta_path.insert(0, _PatchingFinder())
    for name in _PATCH_FUNCTIONS:
        if module := sys.modules.get(name):
            _patch_module(name, module)


_patched_modules: set[ModuleType] = set()


def _patch_module(name: str, module: ModuleType) -> None:
    # A module has two names after `httpx2.alias_httpx`.
    if module not in _patched_modules:
        _patched_modules.add(module)
        pkgutil.resolve_name(f"{__package__}.{_PATCH_FUNCTIONS[name]}")(module)


class _PatchingFinder:
    """Finds a library with the other finders, and patches it after its module has run."""

    def __init__(self) -> None:
        self._pending_names: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A later finder may delegate to every other one, as the base's import guard does.
        if name not in _PATCH_FUNCTIONS or name in self._pending_names:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        self._pending_names.add(name)
        try:
            spec = next(
                filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None
            )
        finally:
            self._pending_names.discard(name)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _patch_module(self._spec.name, module)
