"""The messages between a pytest session and the pytest processes of its base."""

from pathlib import Path

from msgspec import Struct

from errorbar.pytest_plugin.definitions import TestDefinition


class CollectRequest(Struct, frozen=True, kw_only=True):
    arguments: list[str]
    """Head's command line, with its paths mapped to the base."""
    paths: list[str]
    """The files and directories to collect, which replace those in `arguments`."""
    import_paths: list[str]


class CollectResult(Struct, frozen=True):
    tests: list[TestDefinition]
    errors: dict[str, str]
    """The error of each file or directory that could not be collected, by node id."""


class TestBinding(Struct, frozen=True, kw_only=True):
    """How a base process runs one of head's cases."""

    checkout_index: int
    template_id: str
    """The test to run."""
    source_ids: dict[str, str] = {}
    """For each parameter to replace with a value of the base: the id of the test that has that value."""
    pickled_values: dict[str, bytes] = {}
    """The parameters to replace with head's values."""


class BaseLaunch(Struct, frozen=True, kw_only=True):
    """What is needed to start pytest in one checkout of the base."""

    python_argv: list[str]
    working_directory: Path
    variables: dict[str, str]
    log_directory: Path
    violations_path: Path
    request: CollectRequest
