"""Intercept urllib3, the transport of boto3 and requests."""

import functools
import io
import time
from collections.abc import Buffer, Callable
from typing import Any

from errorbar.providers.capture.endpoints import is_model_url
from errorbar.providers.capture.pending_call import ROUTE_HEADER, TIMEOUT_HEADER, PendingCall
from errorbar.providers.capture.recorder import start_call
from errorbar.providers.capture.tls_settings import build_tls_headers

_TLS_SETTINGS = (
    *("ssl_context", "cert_reqs", "ca_cert_data", "server_hostname", "assert_hostname", "assert_fingerprint"),
    *("ssl_minimum_version", "ssl_maximum_version"),
)
_TLS_PATHS = ("ca_certs", "ca_cert_dir", "cert_file", "key_file")


class _ReplayedBody(io.RawIOBase):
    def __init__(self, pending: PendingCall) -> None:
        self._pending, self._chunks, self._current = pending, pending.get_replayed_chunks(), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while not (count := self._current.readinto(buffer)) and (arrival := next(self._chunks, None)):
            time.sleep(arrival[0])
            self._current = io.BytesIO(arrival[1])
        if not count:
            self._pending.reject_overrun(OSError)
        return count


def patch_urllib3(urllib3: Any) -> None:
    # Version 1 returns another type of response from this method, and the app's call must not fail.
    if urllib3.__version__.startswith("1."):
        return
    # Unlike `urlopen`, this method runs once for each retry and redirect.
    send_request = urllib3.HTTPConnectionPool._make_request

    @functools.wraps(send_request)
    def make_request(
        pool: Any, connection: Any, method: str, url: str, *arguments: Any, **options: Any
    ) -> Any:
        if not is_model_url(method, url) or not (pending := _start_request(pool, url, options)):
            return send_request(pool, connection, method, url, *arguments, **options)
        is_preloaded = options.get("preload_content", True)
        with pending.finish_on_error():
            if replayed := pending.replayed_response:
                response = urllib3.HTTPResponse(
                    io.BufferedReader(_ReplayedBody(pending)),
                    replayed.headers,
                    replayed.status,
                    preload_content=is_preloaded,
                    pool=pool,
                    connection=options.get("response_conn"),
                )
                response.release_conn()
                # `stream` would otherwise wait for more bytes than a partial body has.
                response.stream = lambda amt=None, decode_content=None: iter(
                    functools.partial(response.read1, amt or 2**16), b""
                )
            else:
                response = send_request(pool, connection, method, url, *arguments, **options)
        is_decoded = is_preloaded and options.get("decode_content", True)
        pending.start_response(response.status, response.headers.items(), is_decoded=is_decoded)
        if is_preloaded:
            pending.add_chunk(response.data)
            pending.finish(is_exhausted=True)
        else:
            _record_reads(response, pending)
        return response

    urllib3.HTTPConnectionPool._make_request = make_request


def _start_request(pool: Any, url: str, options: dict[str, Any]) -> PendingCall | None:
    if not isinstance(body := options.get("body"), str | bytes | bytearray):
        return None
    if url.startswith("/"):  # A request to a forwarding proxy has the whole URL.
        host = f"[{pool.host}]" if ":" in pool.host else pool.host
        port = "" if (pool.scheme, pool.port) in (("http", 80), ("https", 443)) else f":{pool.port}"
        url = f"{pool.scheme}://{host}{port}{url}"
    headers = {
        _decode_text(name): _decode_text(value) for name, value in (options.get("headers") or {}).items()
    }
    headers |= {TIMEOUT_HEADER: str(options.get("timeout")), ROUTE_HEADER: str(pool.proxy)}
    tls = vars(pool) | pool.conn_kw
    headers |= build_tls_headers(url, *map(tls.get, _TLS_SETTINGS), paths=tuple(map(tls.get, _TLS_PATHS)))
    return start_call(url, headers, body.encode(errors="replace") if isinstance(body, str) else bytes(body))


def _decode_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _record_reads(response: Any, pending: PendingCall) -> None:
    """Wrap the two methods through which every byte of `response` passes, before it is decompressed."""

    def wrap_read(read: Callable[..., bytes]) -> Callable[..., bytes]:
        def read_and_record(size: int | None = None, **options: Any) -> bytes:
            with pending.finish_on_error():
                chunk = read(size, **options)
            pending.add_chunk(chunk)
            if size != 0 and (not chunk or (size is None and read is read_raw and not options.get("read1"))):
                pending.finish(is_exhausted=True)
            return chunk

        return read_and_record

    def read_chunk_length() -> None:
        with pending.finish_on_error():
            update_chunk_length()
        if response.chunk_left == 0:
            pending.finish(is_exhausted=True)

    update_chunk_length, read_raw = response._update_chunk_length, response._raw_read
    response._update_chunk_length = read_chunk_length
    response._raw_read, response._handle_chunk = map(wrap_read, (read_raw, response._handle_chunk))
