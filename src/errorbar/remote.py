"""The team server's client, and the shared response cache that it reads and writes."""

import asyncio
import contextlib
import gzip
import queue
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote, unquote, urlencode

import msgspec
import urllib3

from errorbar.analysis.replacement import UnacceptedChangeError
from errorbar.errors import InputError, ServerError
from errorbar.providers.url import ParsedUrl, find_proxy
from errorbar.records.server_api import (
    API_PREFIX,
    KEY_VARIABLE,
    MAX_CACHE_ENTRY_BYTES,
    MAX_CACHE_KEYS,
    MAX_RUN_BYTES,
    MAX_UPLOAD_BYTES,
    SERVER_VARIABLE,
    ApiKeyIdentity,
    BaselineCriteria,
    CacheEntries,
    CacheLookupRequest,
    ErrorResponse,
    HistoryManifest,
    HistoryManifestUpload,
    HistoryOutputKeys,
    HistoryOutputLookup,
    HistoryOutputs,
    HistoryRun,
    HistoryRunList,
    Pin,
    PinRequest,
    UploadResponse,
)
from errorbar.store import CachedResponse
from errorbar.version import VERSION

# Another product uses an environment variable with the same name. Its key must not be sent to this server.
_KEY_FORMAT = re.compile("errorbar_[0-9a-f]{48}")
_CONNECT_TIMEOUT_S = 10
_READ_TIMEOUT_S = 120
# Following a redirect would send the API key to a host that the user did not configure.
_RETRY = urllib3.Retry(
    total=2,
    redirect=False,
    allowed_methods=None,
    status_forcelist=(502, 503, 504),
    backoff_factor=0.25,
    raise_on_status=False,
    respect_retry_after_header=False,
)


class TeamServerClient:
    """An HTTP client for the team server.

    Methods raise `InputError` if the server rejects a request, and `ServerError` if it fails or is
    unreachable.
    """

    def __init__(self, environ: Mapping[str, str], read_timeout_s: float = _READ_TIMEOUT_S) -> None:
        if not environ.get(SERVER_VARIABLE, "").strip():
            raise InputError(f"no team server is named. Set {SERVER_VARIABLE} to its URL, or pass --server.")
        try:
            url = ParsedUrl.parse(environ[SERVER_VARIABLE], SERVER_VARIABLE)
        except ValueError as error:
            raise InputError(str(error)) from None
        if url.path.strip("/") or url.query or url.login:
            raise InputError(
                f"{SERVER_VARIABLE} must be a URL with no path, query or credentials, such as {url.origin}."
            )
        self.origin, key = url.origin, environ.get(KEY_VARIABLE, "").strip()
        if not key:
            raise InputError(f"set {KEY_VARIABLE} to a key from {self.origin}/keys.")
        if not _KEY_FORMAT.fullmatch(key):
            raise InputError(
                f"{KEY_VARIABLE} was not sent: a team server's key is 'errorbar_' and 48 hexadecimal digits. "
                f"It may be truncated, or belong to another product. Get a key from {self.origin}/keys."
            )
        self._headers = {
            "Authorization": f"Bearer {key}",
            "User-Agent": f"errorbar/{VERSION}",
            "Accept-Encoding": "gzip",
        }
        self._timeout = urllib3.Timeout(connect=_CONNECT_TIMEOUT_S, read=read_timeout_s)
        self._pool = _create_pool(find_proxy(url, environ))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.clear()

    def get_identity(self) -> ApiKeyIdentity:
        return self._request_json("GET", "/me", ApiKeyIdentity)

    def upload_run(self, run: Path) -> UploadResponse:
        if run.stat().st_size > MAX_RUN_BYTES:
            raise InputError(f"the server accepts a run of at most {MAX_RUN_BYTES >> 30} GiB.")
        with run.open("rb") as file, tempfile.TemporaryFile() as compressed:
            with gzip.GzipFile(fileobj=compressed, mode="wb", compresslevel=3) as gzip_file:
                shutil.copyfileobj(file, gzip_file)
            if (size := compressed.tell()) > MAX_UPLOAD_BYTES:
                raise InputError(f"the server accepts at most {MAX_UPLOAD_BYTES >> 20} MiB, compressed.")
            compressed.seek(0)
            headers = {"Content-Type": "application/jsonl", "Content-Encoding": "gzip"}
            response = self._send_request(
                "POST", "/runs", compressed, headers | {"Content-Length": str(size)}
            )
            return self._decode_response(response, UploadResponse)

    def download_run(self, run: str, destination: IO[bytes]) -> None:
        self._download(f"/runs/{quote(run, safe='')}/file", destination)

    def download_baseline(
        self, suite: str, criteria: BaselineCriteria | None, destination: IO[bytes]
    ) -> None:
        self._download(_build_suite_path("/baseline/file", suite, criteria), destination)

    def get_pin(self, suite: str) -> Pin:
        return self._request_json("GET", _build_suite_path("/baseline", suite), Pin)

    def pin_baseline(self, suite: str, choice: PinRequest) -> Pin:
        return self._request_json("PUT", _build_suite_path("/baseline", suite), Pin, choice)

    def unpin_baseline(self, suite: str) -> None:
        self._send_request("DELETE", _build_suite_path("/baseline", suite)).drain_conn()

    def get_cache_entries(self, keys: list[str]) -> dict[str, msgspec.Raw]:
        return self._request_json("POST", "/cache/lookup", CacheEntries, CacheLookupRequest(keys)).replies

    def put_cache_entries(self, entries: dict[str, msgspec.Raw]) -> None:
        self._send_request("POST", "/cache", msgspec.json.encode(CacheEntries(entries))).drain_conn()

    def get_history_manifest(self, system: str) -> bytes | None:
        return self._request_json("GET", f"/history/manifest?system={system}", HistoryManifest).content

    def put_history_manifest(self, system: str, manifest: HistoryManifestUpload) -> list[str]:
        """Replace the manifest of `system`, and return the keys of its outputs that the server lacks."""
        return self._request_json(
            "PUT", f"/history/manifest?system={system}", HistoryOutputKeys, manifest
        ).keys

    def get_history_outputs(self, keys: list[str]) -> dict[str, bytes]:
        return self._request_json(
            "POST", "/history/outputs/lookup", HistoryOutputs, HistoryOutputLookup(keys)
        ).outputs

    def put_history_outputs(self, outputs: dict[str, bytes]) -> None:
        self._send_request(
            "POST", "/history/outputs", msgspec.json.encode(HistoryOutputs(outputs))
        ).drain_conn()

    def list_history_runs(self, comparison: str) -> list[bytes]:
        response = self._request_json("GET", f"/history/runs?comparison={comparison}", HistoryRunList)
        return [run.content for run in response.runs]

    def add_history_run(self, comparison: str, content: bytes) -> None:
        body = msgspec.json.encode(HistoryRun(content))
        self._send_request("POST", f"/history/runs?comparison={comparison}", body).drain_conn()

    def _request_json[T](self, method: str, path: str, response_type: type[T], body: Any = None) -> T:
        return self._decode_response(
            self._send_request(method, path, body and msgspec.json.encode(body)), response_type
        )

    def _download(self, path: str, destination: IO[bytes]) -> None:
        response = self._send_request("GET", path)
        if not response.headers.get("Content-Type", "").startswith("application/json"):
            raise self._build_protocol_error(response)
        try:
            destination.writelines(response.stream())
        except urllib3.exceptions.HTTPError as error:
            raise self._build_connection_error(error) from None

    def _send_request(
        self, method: str, path: str, body: bytes | IO[bytes] | None = None, headers: Mapping[str, str] = {}
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._pool.request(
                method,
                f"{self.origin}{API_PREFIX}{path}",
                body=body,
                headers={
                    **self._headers,
                    **({"Content-Type": "application/json"} if body else {}),
                    **headers,
                },
                timeout=self._timeout,
                retries=_RETRY,
                redirect=False,
                preload_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._build_connection_error(error) from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return response
        if response.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and b'"error"' not in response.data:
            raise InputError(f"{self.origin}, or a proxy in front of it, rejects a request of this size.")
        problem = self._decode_response(response, ErrorResponse)
        message = problem.error[:1000]
        if problem.baseline_change:
            raise UnacceptedChangeError(message, problem.baseline_change)
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ServerError(f"the team server {self.origin} failed: {message}")
        raise InputError(f"{self.origin}: {message}")

    def _decode_response[T](self, response: urllib3.BaseHTTPResponse, response_type: type[T]) -> T:
        try:
            return msgspec.json.decode(response.data, type=response_type)
        except urllib3.exceptions.HTTPError as error:
            raise self._build_connection_error(error) from None
        except msgspec.DecodeError, UnicodeDecodeError:
            raise self._build_protocol_error(response) from None

    def _build_protocol_error(self, response: urllib3.BaseHTTPResponse) -> ServerError:
        message = (
            f"{self.origin} returned {response.status} {response.reason}, not a team server API response."
        )
        return ServerError(
            f"{message} Check that the server is running, and the http or https in {SERVER_VARIABLE}."
        )

    def _build_connection_error(self, error: urllib3.exceptions.HTTPError) -> ServerError:
        cause = (
            error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) and error.reason else error
        )
        return ServerError(f"cannot reach the team server {self.origin}: {cause.__cause__ or cause}.")


def _create_pool(proxy: str | None) -> urllib3.PoolManager:
    if proxy is None:
        return urllib3.PoolManager()
    try:
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
        return urllib3.ProxyManager(proxy, proxy_headers=headers)
    except ValueError:
        raise InputError("the proxy in the environment must be an http or https URL.") from None


def _build_suite_path(path: str, suite: str, criteria: BaselineCriteria | None = None) -> str:
    parameters = {"suite": suite} | (msgspec.structs.asdict(criteria) if criteria else {})
    return f"{path}?{urlencode(parameters)}"


_CacheLookup = tuple[str, Future[CachedResponse | None]]
_CacheWrite = tuple[str, msgspec.Raw]


class SharedCache:
    """The team server's response cache. One thread sends the requests, batching queued operations."""

    def __init__(
        self, client: TeamServerClient, notify: Callable[[str], None], *, allow_writes: bool
    ) -> None:
        self._client, self._notify, self._allow_writes = client, notify, allow_writes
        self._queue = queue.SimpleQueue[_CacheLookup | _CacheWrite | None]()
        self._can_read = self._can_write = False
        self._thread = threading.Thread(target=self._process_queue, daemon=True)

    def __enter__(self) -> Self:
        try:
            identity = self._client.get_identity()
        except (InputError, ServerError) as error:
            self._disable(error)
        else:
            self._can_read, self._can_write = True, self._allow_writes and identity.scope != "read"
            verb = "Sharing" if self._can_write else "Reading"
            self._notify(f"{verb} the cache of {identity.project} at {self._client.origin}.")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._thread.join()

    async def get(self, key: bytes) -> CachedResponse | None:
        if not self._can_read:
            return None
        future = Future[CachedResponse | None]()
        self._queue.put((key.hex(), future))
        return await asyncio.wrap_future(future)

    def put(self, key: bytes, entry: CachedResponse) -> None:
        if self._can_write and len(content := msgspec.json.encode(entry)) <= MAX_CACHE_ENTRY_BYTES:
            self._queue.put((key.hex(), msgspec.Raw(content)))

    def _process_queue(self) -> None:
        batch: list[_CacheLookup | _CacheWrite | None] = []
        while None not in batch:
            batch = [self._queue.get()]
            while len(batch) < MAX_CACHE_KEYS and not self._queue.empty():
                batch.append(self._queue.get())
            pairs = list(filter(None, batch))
            self._resolve_lookups([(key, item) for key, item in pairs if isinstance(item, Future)])
            self._write_entries({key: item for key, item in pairs if isinstance(item, msgspec.Raw)})

    def _resolve_lookups(self, lookups: list[_CacheLookup]) -> None:
        lookups = [(key, future) for key, future in lookups if future.set_running_or_notify_cancel()]
        entries = {}
        try:
            if lookups and self._can_read:
                entries = self._client.get_cache_entries([key for key, _ in lookups])
        except (InputError, ServerError) as error:
            self._disable(error)
        finally:
            for key, future in lookups:
                future.set_result(_decode_cache_entry(entries.get(key)))

    def _write_entries(self, entries: dict[str, msgspec.Raw]) -> None:
        try:
            if entries and self._can_write:
                self._client.put_cache_entries(entries)
        except (InputError, ServerError) as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        self._can_read = self._can_write = False
        self._notify(f"Continuing without the shared cache: {error}")


def _decode_cache_entry(content: msgspec.Raw | None) -> CachedResponse | None:
    """Decode `content`, treating an entry that this version cannot decode as a cache miss."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        return None if content is None else msgspec.json.decode(content, type=CachedResponse)
    return None
