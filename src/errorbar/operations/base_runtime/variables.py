"""Select the environment variables that configure a system, and remove the secrets from their values."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from errorbar.operations.base_runtime.checkout import SOURCE_SUFFIXES
from errorbar.suite.environment_secrets import find_secrets
from errorbar.suite.secrets import REDACTED

_MAX_SCANNED_BYTES = 2**19
_SCANNED_SUFFIXES = (*SOURCE_SUFFIXES, "", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".example")
_WORD_TABLE = bytes(
    ord(character.upper()) if re.fullmatch(r"\w", character, re.ASCII) else ord(" ")
    for character in map(chr, range(256))
)
# These describe the shell, the machine or the CI job, and differ between runs of one system.
_SESSION_NAME = re.compile(
    r"_|CI|HOME|USER(NAME)?|LOGNAME|HOST(NAME)?|(OLD)?PWD|SHELL|SHLVL|(PYTHON|MAN)?PATH|TE?MP(DIR)?|COLUMNS"
    r"|LINES|DISPLAY|EDITOR|PAGER|BROWSER|(COLOR)?TERM|(NO|FORCE)_COLOR|PS\d|TMUX|WORKSPACE|VIRTUAL_ENV.*"
    r"|(GITHUB|GITLAB|GIT|RUNNER|ACTIONS|CI|CIRCLE|JENKINS|BUILD|JOB|SSH|XDG|TERM|TMUX|VSCODE|CONDA|UV"
    r"|PYTEST|ERRORBAR|DASK|NPM)_.*|BUILDKITE.*|(.*_)?(SHARD|RUN_ID|COMMIT|SHA|BRANCH)(_.*)?",
    re.IGNORECASE,
)
# A library reads these, so the repository need not name them.
_MODEL_SETTING_NAME = re.compile(
    r"(.*_)?(MODEL|LLM|PROMPT|TEMPERATURE|BASE_URL|API_BASE|API_VERSION)(_.*)?"
    r"|(OPENAI|ANTHROPIC|AZURE_OPENAI|GEMINI|GOOGLE_GENAI|VERTEX|BEDROCK|OLLAMA|LITELLM|MISTRAL|GROQ)_.*"
)
_CREDENTIAL_NAME = re.compile(
    r"(API_?KEY|ACCESS_KEY(_ID)?|SECRET(_KEY)?|PASSWORD|(AUTH|ACCESS)_TOKEN)$", re.I
)
_DOTENV_NAME = re.compile(r"\.env(rc)?(\..*)?|.*\.env")
_CREDENTIAL_FILE_NAME = re.compile(r"\.?(secrets?|credentials?|service.account)\b.*|.*\.pem", re.IGNORECASE)
_PRIVATE_KEY_BODY = re.compile(r"(?<=PRIVATE KEY-----).+?(?=-----END)", re.DOTALL)
_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?["']?([\w.-]+)["']?\s*[=:]\s*["']?(.*?)["']?,?\s*""")


def find_words(content: bytes) -> set[bytes]:
    """Return the identifiers in `content`, in upper case."""
    return set(content.translate(_WORD_TABLE).split())


def read_source_words(root: Path, names: Iterable[str]) -> set[bytes]:
    """Return the identifiers in those files of `names` that are source code or configuration."""
    words = set[bytes]()
    for name in names:
        path = root / name
        is_scanned = path.suffix in _SCANNED_SUFFIXES or path.name == "package.json"
        if is_scanned and path.is_file() and path.stat().st_size <= _MAX_SCANNED_BYTES:
            words |= find_words(path.read_bytes())
    return words


def select_variables(environ: Mapping[str, str], words: set[bytes]) -> dict[str, str]:
    """Return the variables in `environ` that a system whose source has `words` may read, without secrets.

    Settings libraries ignore case and add a prefix, so `model` selects MODEL and `APP_` selects APP_TOP_K.
    """
    variables = {}
    for name, value in environ.items():
        upper_name = name.upper()
        spellings = {upper_name, *(upper_name[: match.end()] for match in re.finditer("(?<=.)_", upper_name))}
        is_named = any(spelling.encode(errors="replace") in words for spelling in spellings)
        if (is_named or _MODEL_SETTING_NAME.fullmatch(upper_name)) and not _SESSION_NAME.fullmatch(name):
            variables[name] = _remove_secrets(name, value)
    return {name: value for name, value in variables.items() if value != REDACTED}


def is_settings_file(name: str) -> bool:
    """Return whether the file `name` holds local settings or credentials, which no build or app writes."""
    base_name = name.rpartition("/")[2]
    return bool(_DOTENV_NAME.fullmatch(base_name) or _CREDENTIAL_FILE_NAME.fullmatch(base_name))


def remove_file_secrets(text: str) -> str:
    """Return the settings in the `text` of a settings file, without comments and secrets."""
    lines = []
    for line in _PRIVATE_KEY_BODY.sub("", text).splitlines():
        if match := _ASSIGNMENT.fullmatch(line):
            lines.append(f"{match[1]}={_remove_secrets(match[1], match[2])}")
        elif line.strip() and not line.lstrip().startswith("#"):
            lines.append(_remove_secrets("", line))
    return "\n".join(lines)


def _remove_secrets(name: str, value: str) -> str:
    if _CREDENTIAL_NAME.search(name):
        return REDACTED
    for secret in sorted(set(find_secrets(name, value)), key=len, reverse=True):
        value = value.replace(secret, REDACTED)
    return value
