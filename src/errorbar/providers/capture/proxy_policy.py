"""Decide which base-URL variables of a program can point at the capture proxy without changing its behavior.

An uncaptured call only costs money, so a variable is unchanged if the proxy might affect the program.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit
lazy import ssl
lazy from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from msgspec import Struct

PROXY_HOST = "127.0.0.1"
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
)

# The SDKs append a path to each of these. Bedrock's is omitted because SigV4 signs the host and the path,
# and Vertex AI's because google-genai selects its credentials by the host.
_BASE_URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
_VENDOR_URLS = {
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
}
_PLAIN_URL = re.compile(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?(?:/[\w./~%:-]*)?", re.ASCII)
_SIGNED_HOST_SUFFIXES = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_TLS_VARIABLES = ("NODE_TLS_REJECT_UNAUTHORIZED", "SSL_VERIFY", "CLAUDE_CODE_CLIENT_CERT")

_OWN_NETWORK = re.compile(
    r"\b(?:docker\w*|podman|nerdctl|kubectl|apptainer|singularity|lxc|incus|limactl|testcontainers|ssh|srun"
    r"|unshare|nsenter|netns|bwrap|firejail|nsjail|runsc|systemd-run|systemd-nspawn|sandbox-exec"
    r"|proxychains\d?|torsocks|allow-net=|(?i:\w*sigv?4\w*|aws4\w*|(?:https?|no|all)_proxy|\w*ProxyAgent))\b"
    r"|\bprox(?:y|ies)\s*[=:]|--proxy\b"
)
"""Matches a program that may not reach this loopback interface, or that routes or signs its requests."""
_OWN_TLS = re.compile(
    r"\b(?:verify|cert|ca)\s*[=:]|rejectUnauthorized|SSLContext|_create_unverified|create_default_context"
    r"|truststore|use-system-ca|--(?:insecure|cacert|cert)\b|\bcurl\b.* -\w*k|tls\.Config|\blitellm\b"
)
"""Matches a program that configures TLS itself. LiteLLM adapts a request to the vendor's host."""
_URL_INSPECTION = re.compile(
    r"""(?i)(?:includes|startswith|contains|hasprefix|indexof|match)\([^()\n]*["'/^](?:http|localhost|127\\?\.)"""
    r"""|["'](?:https?\b|localhost|127\.)[^"'\n]*["']\s+(?:not\s+)?in\b|(?:[=!]=|\s=~)\s*["'^]?http"""
    r"""|\.(?:hostname|host|netloc|origin|protocol|scheme)\b|HTTPSConnection|["'](?:node:)?(?:https|http2)["']"""
    r"""|_URL\}?"?\s+(?:in\s+http|!?=\s)"""
)
"""Matches code that branches on a URL's scheme or host."""
_SDK_IMPORT = re.compile(
    r"""(?:\b(?:import|from) +["']?|require\(["'])(?:@ai-sdk/|@langchain/|langchain_)?"""
    r"(?:(?P<OPENAI>openai)|(?P<ANTHROPIC>@?anthropic)|(?P<GOOGLE>@?google(?:[./_-]| import )genai))"
    r"|(?P<AWS>bedrock-runtime)"
)
"""Each group is named by the prefix of its SDK's variables."""

_FILE_REFERENCE = re.compile(
    r"(?m)(?P<path>\.\.?/[\w./-]+|\b[\w./-]{1,200}\.(?:sh|py|[cm]?[jt]s|rb|go)\b)"
    r"|^[ \t]*(?:from[ \t]+\.*(?P<package>[\w.]*)[ \t]+)?import[ \t]+(?P<module>[\w.]+)"
)
_SOURCE_SUFFIXES = ("", ".js", ".ts", ".mjs", ".py", "/index.js", "/index.ts", "/__init__.py", "/__main__.py")
_TASK_FILES = {"make": "Makefile", "just": "justfile", "task": "Taskfile.yml"} | dict.fromkeys(
    ("npm", "pnpm", "yarn", "bun"), "package.json"
)
_MAX_SOURCE_COUNT = 300
_MAX_SOURCE_BYTES = 2**18


class ProxyPlan(Struct, frozen=True):
    base_urls: dict[str, str]
    """The variables to point at the proxy, with their original values."""
    may_miss_calls: bool = False
    """Whether the program also imports an SDK whose calls bypass the proxy."""


def plan_proxy(argv: Sequence[str], directory: Path, env: Mapping[str, str]) -> ProxyPlan:
    """Select the variables of `env` to point at the proxy.

    An unset variable stays unset. The program may take its endpoint from a `.env` file, a profile or a secret
    manager, and setting the variable would send that endpoint's requests and key to the vendor.
    """
    urls = {name: env[name] for name in _BASE_URL_VARIABLES if _is_forwardable(env.get(name, ""), env)}
    sdk_prefixes: set[str | None] = set()
    for source in _read_sources(argv, directory, env) if urls else ():
        if _OWN_NETWORK.search(source):
            return ProxyPlan({})
        sdk_prefixes.update(match.lastgroup for match in _SDK_IMPORT.finditer(source))
        if _OWN_TLS.search(source):
            urls = {name: url for name, url in urls.items() if not url.startswith("https:")}
        if any(name in source for name in urls) and _URL_INSPECTION.search(source):
            urls = {name: url for name, url in urls.items() if name not in source}
    return ProxyPlan(urls, bool(sdk_prefixes - {name.partition("_")[0] for name in urls}))


def suggest_export_command(argv: Sequence[str], directory: Path, env: Mapping[str, str]) -> str | None:
    """Return the command that sets the variables which capture lacks for the SDKs that a program imports."""
    prefixes = {
        match.lastgroup
        for source in _read_sources(argv, directory, env)
        for match in _SDK_IMPORT.finditer(source)
    }
    prefixes -= {name.partition("_")[0] for name in _BASE_URL_VARIABLES if env.get(name)}
    unset_urls = {name: url for name, url in _VENDOR_URLS.items() if name.partition("_")[0] in prefixes}
    usable_urls = plan_proxy(argv, directory, {**env, **unset_urls}).base_urls if unset_urls else {}
    if assignments := [f"{name}={url}" for name, url in unset_urls.items() if name in usable_urls]:
        return f"export {' '.join(assignments)}"
    return None


def _is_forwardable(url: str, env: Mapping[str, str]) -> bool:
    if not _PLAIN_URL.fullmatch(url):
        return False
    try:
        parts = urlsplit(url)
        if parts.port == 0:
            return False
    except ValueError:
        return False
    if str(parts.hostname).endswith(_SIGNED_HOST_SUFFIXES):
        return False
    if parts.scheme == "https":
        paths = ssl.get_default_verify_paths()
        if not (paths.cafile or paths.capath) or any(map(env.get, _TLS_VARIABLES)):
            return False
    # Python's clients obey HTTP_PROXY and Node.js's do not by default, so the program's route is unknown.
    return not (_may_use_proxy(parts.scheme, parts.netloc, env) or _may_use_proxy("http", PROXY_HOST, env))


def _may_use_proxy(scheme: str, authority: str, env: Mapping[str, str]) -> bool:
    if not any(value and name.lower() in (f"{scheme}_proxy", "all_proxy") for name, value in env.items()):
        return False
    exclusions = [value for name, value in env.items() if name.lower() == "no_proxy"] or [""]
    return not all(proxy_bypass_environment(authority, {"no": value}) for value in exclusions)


def _read_sources(argv: Sequence[str], directory: Path, env: Mapping[str, str]) -> Iterator[str]:
    """Yield the command line, the text files that it names, and those that they name or import in turn."""
    yield (command := " ".join(argv))
    if executable := shutil.which(argv[0], path=env.get("PATH")):
        yield _read_text(Path(executable))  # It may be a wrapper script.
    names = [*argv, *(name.replace(".", "/") for name in argv), *_find_references(command)]
    names += [_TASK_FILES[word] for word in re.findall(r"\w+", command) if word in _TASK_FILES]
    queue, visited = [(directory, name) for name in names], set()
    source_paths: set[Path] = set()
    for parent, name in queue:
        if (parent, name) in visited or len(source_paths) >= _MAX_SOURCE_COUNT:
            continue
        visited.add((parent, name))
        for suffix in _SOURCE_SUFFIXES:
            with contextlib.suppress(OSError, ValueError):
                path = parent / (name + suffix)
                if not path.is_file() or (path := path.resolve()) in source_paths:
                    continue
                source_paths.add(path)
                yield (source := _read_text(path))
                references = _find_references(source)
                queue += [(root, other) for root in (path.parent, directory) for other in references]


def _read_text(path: Path) -> str:
    """Return the start of a file, or "" if it is binary or unreadable."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SOURCE_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in content else content.decode(errors="replace")


def _find_references(source: str) -> list[str]:
    names = []
    for match in _FILE_REFERENCE.finditer(source):
        if match["path"]:
            # TypeScript imports a module by the name of its compiled file.
            path = match["path"].removesuffix(".js")
            names += [path, path.rpartition("/")[2]]  # Its directory may be a shell variable.
        else:
            package = match["package"] or ""
            names += [name.strip(".").replace(".", "/") for name in (package, f"{package}.{match['module']}")]
    return [name for name in names if name]
