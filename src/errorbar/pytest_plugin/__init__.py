"""The pytest plugin's entry point.

pytest calls `getattr` on every name of this module, which would resolve a lazy import. Keep those in `hooks`.
"""

from errorbar.pytest_plugin.hooks import (
    errorbar_trial,
    pytest_addoption,
    pytest_configure,
    pytest_load_initial_conftests,
)

__all__ = ["errorbar_trial", "pytest_addoption", "pytest_configure", "pytest_load_initial_conftests"]
