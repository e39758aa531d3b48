"""Content digests. Stored runs, baselines and the cache require that they never change."""

from hashlib import blake2b, sha256
from typing import Any

import msgspec

_ENCODER = msgspec.json.Encoder(order="sorted", enc_hook=str)


def encode_canonical_json(value: Any) -> bytes:
    """Encode `value` as JSON with sorted keys, so that equal values give equal bytes."""
    return _ENCODER.encode(value)


def compute_digest(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()


def compute_source_digest(source: bytes) -> str:
    """Return a 12-character digest of `source` that is the same for LF and CRLF line endings."""
    return sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]
