"""Look up the built-in or plugin class for a `type:` key, and import it on first use."""

import pkgutil
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple
lazy from importlib.metadata import EntryPoint, entry_points

from errorbar.errors import InputError, format_suggestion


class PluginError(InputError, ValueError):
    """An installed plugin is unusable. A caller that knows the line in the suite can add it."""


class _PluginInterface(NamedTuple):
    """The entry point group of one category of plugin, and the requirements for its classes."""

    group: str
    bases: tuple[str, ...]
    required_attribute: str | None = None
    """A class attribute that the base classes do not define and a plugin must."""
    fallback_name: str | None = None
    """A built-in type that accepts almost any input, and is therefore listed after the plugins."""


_PLUGIN_INTERFACES = {
    "check": _PluginInterface(
        "errorbar.checks",
        ("errorbar.checks:Rule", "errorbar.checks:Program", "errorbar.checks:Judge"),
        "kind",
    ),
    "provider": _PluginInterface("errorbar.providers", ("errorbar.providers:Provider",), "shorthand"),
    "results": _PluginInterface(
        "errorbar.importers", ("errorbar.importers.base:Reader",), fallback_name="table"
    ),
}


class TypeRegistry[T]:
    """Maps each type name to a `module:Class` path. Entry points add names, and never replace one."""

    def __init__(self, category: str, paths: Mapping[str, str]) -> None:
        self._category = category
        self._paths = paths
        self._interface = _PLUGIN_INTERFACES.get(category)
        self._loaded: dict[str, type[T]] = {}

    def get_builtin_names(self) -> Collection[str]:
        """Return the built-in type names, without scanning the installed packages."""
        return self._paths.keys()

    def get_names(self) -> Collection[str]:
        """Return all type names. Entry points are scanned once, on iteration or for an unknown name."""
        return _LazyTypeNames(self)

    def find(self, name: str) -> type[T]:
        """Return the class registered as `name`, or raise `ValueError`."""
        if name in self._paths:
            loaded_class: type[T] = _import_object(self._paths[name])
            return loaded_class
        if name not in self._plugins:
            raise ValueError(
                f"unknown {self._category} type {name!r}. {format_suggestion(name, self.get_names())}"
            )
        if name not in self._loaded:
            self._loaded[name] = self._load_plugin(name)
        return self._loaded[name]

    def _iter_names(self) -> Iterator[str]:
        fallback_name = self._interface and self._interface.fallback_name
        yield from (name for name in self._paths if name != fallback_name)
        yield from sorted(self._plugins)
        yield from (name for name in self._paths if name == fallback_name)

    @cached_property
    def _plugins(self) -> dict[str, list[EntryPoint]]:
        if self._interface is None:
            return {}
        try:
            entries = entry_points(group=self._interface.group)
        except Exception as error:
            raise PluginError(f"cannot read the entry points of the installed packages: {error}.") from None
        plugins: dict[str, list[EntryPoint]] = {}
        for entry in entries:
            if entry.name not in self._paths:
                plugins.setdefault(entry.name, []).append(entry)
        return plugins

    def _load_plugin(self, name: str) -> Any:
        assert self._interface
        entries = self._plugins[name]
        origins = " and ".join(
            sorted(f"{entry.dist.name if entry.dist else 'a package'} ({entry.value})" for entry in entries)
        )

        def make_plugin_error(problem: str) -> PluginError:
            return PluginError(
                f"cannot use the {self._category} plugin {name!r} from {origins}: {problem}. "
                "Repair or uninstall it."
            )

        if len({entry.value for entry in entries}) > 1:
            raise make_plugin_error("only one package may register that name")
        try:
            loaded_class = entries[0].load()
        except (Exception, SystemExit) as error:
            raise make_plugin_error(
                f"importing the entry point raised {type(error).__name__}: {error}"
            ) from None
        bases, attribute = self._interface.bases, self._interface.required_attribute
        if not isinstance(loaded_class, type) or not issubclass(
            loaded_class, tuple(map(_import_object, bases))
        ):
            raise make_plugin_error(
                f"the entry point is not a subclass of {' or '.join(bases).replace(':', '.')}"
            )
        missing_attributes = sorted(getattr(loaded_class, "__abstractmethods__", ()))
        if attribute and not hasattr(loaded_class, attribute):
            missing_attributes.append(attribute)
        if missing_attributes:
            raise make_plugin_error(f"the class does not define `{missing_attributes[0]}`")
        return loaded_class


class _LazyTypeNames(Collection[str]):
    """A view of a registry's type names that loads entry points only when needed."""

    def __init__(self, registry: TypeRegistry[Any]) -> None:
        self._registry = registry

    def __iter__(self) -> Iterator[str]:
        return self._registry._iter_names()

    def __contains__(self, name: object) -> bool:
        return name in self._registry.get_builtin_names() or name in self._registry._plugins

    def __len__(self) -> int:
        return sum(1 for _ in self)


@cache
def _import_object(path: str) -> Any:
    return pkgutil.resolve_name(path)
