"""Digest a client's TLS settings. A replayed call makes no handshake, so new settings must be a miss."""

import functools
import os
import ssl
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from errorbar.providers.capture.recorder import get_current_recorder

TLS_HEADER = "errorbar-client-tls"
"""A pseudo-header that is never sent."""

_CLIENT_CERTIFICATE_KEY = "_errorbar_client_certificate"
_DESCRIPTION_KEY = "_errorbar_description"
_CONTEXT_ATTRIBUTES = ("verify_mode", "verify_flags", "check_hostname", "minimum_version", "maximum_version")


def patch_ssl(module: Any) -> None:
    """Record each context's client certificate, which `SSLContext` has no method to return."""
    load_cert_chain = module.SSLContext.load_cert_chain

    @functools.wraps(load_cert_chain)
    def load_and_record(context: Any, certfile: Any, *arguments: Any, **options: Any) -> None:
        load_cert_chain(context, certfile, *arguments, **options)
        vars(context)[_CLIENT_CERTIFICATE_KEY] = _digest_file(certfile)

    module.SSLContext.load_cert_chain = load_and_record


def build_tls_headers(url: str, *settings: object, paths: tuple[Any, ...] = ()) -> dict[str, str]:
    """Return `TLS_HEADER` for the `settings` and certificate `paths` of a call that may be replayed."""
    recorder = get_current_recorder()
    if not (url.startswith("https:") and recorder and recorder.replay_session):
        return {}
    return {TLS_HEADER: digest_tls_settings(*settings, paths=paths)}


def digest_tls_settings(*settings: object, paths: tuple[Any, ...] = ()) -> str:
    descriptions = [*map(_describe_setting, settings), *map(_digest_file, paths)]
    return sha256(ascii(descriptions).encode()).hexdigest()


def _describe_setting(setting: object) -> object:
    if isinstance(setting, str | bytes | int | None):
        return setting
    if not isinstance(setting, ssl.SSLContext):
        return type(setting).__name__
    # urllib3 and truststore modify a context when they connect, so it is described once, before that.
    if _DESCRIPTION_KEY not in vars(setting):
        context = getattr(setting, "_ctx", setting)  # truststore wraps a context.
        description = (
            type(setting).__module__,
            [int(getattr(context, name)) for name in _CONTEXT_ATTRIBUTES],
            sha256(b"".join(sorted(context.get_ca_certs(binary_form=True)))).hexdigest(),
            vars(setting).get(_CLIENT_CERTIFICATE_KEY) or vars(context).get(_CLIENT_CERTIFICATE_KEY),
        )
        vars(setting).setdefault(_DESCRIPTION_KEY, description)
    return vars(setting)[_DESCRIPTION_KEY]


def _digest_file(path: Any) -> str | None:
    """Return a digest of the content, since a path in the repository differs between base and head."""
    if not path:
        return None
    try:
        file = Path(os.fsdecode(path))
        if file.is_dir():
            return ascii(sorted(entry.name for entry in file.iterdir()))
        # Reading a pipe would block, or consume the certificate.
        return _read_digest(file, file.stat().st_mtime_ns) if file.is_file() else "not a file"
    except OSError:
        return "unreadable"


@functools.lru_cache(maxsize=32)
def _read_digest(file: Path, modified_ns: int) -> str:
    with file.open("rb") as content:
        return file_digest(content, "sha256").hexdigest()
