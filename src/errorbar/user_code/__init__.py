"""Load, call and fingerprint the user's Python functions."""

from errorbar.user_code.execution import CALLER_LOOP, UserFunctionError, run_in_thread
from errorbar.user_code.function import CALLABLE_REGISTRY, CallableRegistry, UserFunction, get_callable_name

__all__ = [
    "CALLABLE_REGISTRY",
    "CALLER_LOOP",
    "CallableRegistry",
    "UserFunction",
    "UserFunctionError",
    "get_callable_name",
    "run_in_thread",
]
