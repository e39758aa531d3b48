"""Load suite files and data files into validated cases and variants."""

from errorbar.suite.fingerprints import compute_inputs_digest, normalize_var_names
from errorbar.suite.load import (
    SUITE_FILES,
    find_suite,
    has_suite,
    load_cases,
    load_suite,
    read_suite_name,
    read_suite_settings,
)
from errorbar.suite.model import (
    Case,
    ConfiguredSystem,
    ConversationTurn,
    LoadedSuite,
    SavedAnswer,
    SavedAnswers,
    Variant,
    get_last_user_text,
)
from errorbar.suite.saved_outputs import read_outputs
from errorbar.suite.schema import build_suite_schema
from errorbar.suite.secrets import SecretRegistry
from errorbar.suite.selection import parse_split_names
from errorbar.suite.tools import ToolRegistry

__all__ = [
    "SUITE_FILES",
    "Case",
    "ConfiguredSystem",
    "ConversationTurn",
    "LoadedSuite",
    "SavedAnswer",
    "SavedAnswers",
    "SecretRegistry",
    "ToolRegistry",
    "Variant",
    "build_suite_schema",
    "compute_inputs_digest",
    "find_suite",
    "get_last_user_text",
    "has_suite",
    "load_cases",
    "load_suite",
    "normalize_var_names",
    "parse_split_names",
    "read_outputs",
    "read_suite_name",
    "read_suite_settings",
]
