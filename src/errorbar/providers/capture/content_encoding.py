"""Decompress an HTTP body."""

import importlib.util
import zlib
lazy from compression import zstd

MAX_BODY_BYTES = 64 * 2**20


def decompress_body(body: bytes, content_encoding: str) -> bytes:
    """Undo `content_encoding`. `body` may be the start of a longer stream."""
    for encoding in reversed(content_encoding.lower().replace(",", " ").split()):
        if encoding in ("gzip", "x-gzip", "deflate"):
            try:
                body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, MAX_BODY_BYTES)
            except zlib.error:  # Some servers send deflate without the zlib header.
                body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, MAX_BODY_BYTES)
        elif encoding == "zstd":
            frames, size = [], 0
            while body and size < MAX_BODY_BYTES:
                decompressor = zstd.ZstdDecompressor()
                frames.append(decompressor.decompress(body, MAX_BODY_BYTES - size))
                body, size = decompressor.unused_data, size + len(frames[-1])
            body = b"".join(frames)
        elif encoding == "br":
            # A client asks for Brotli only if one of these packages is installed.
            package = "brotli" if importlib.util.find_spec("brotli") else "brotlicffi"
            body = importlib.import_module(package).Decompressor().process(body)
    return body
