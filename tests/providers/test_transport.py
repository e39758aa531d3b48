import asyncio
import gzip
import itertools
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading

import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_response,
    make_request,
    send_requests,
)
from support.server import MockResponse, MockServer, make_chat_response

from errorbar.provider_errors import MAX_RESPONSE_BYTES
from errorbar.providers import http_client
from errorbar.providers import url as address


def test_redirect_is_not_followed():
    with MockServer(lambda _: make_chat_response("x")) as target:
        error = capture_provider_error(
            get_response, "openai", MockResponse(307, headers={"Location": target.url})
        )
    assert (error.fault, target.requests) == ("blocked", [])
    assert target.url in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="the option has another name")
def test_tcp_keepalive_starts_after_60_seconds(monkeypatch):
    sockets, create_socket, options = [], http_client._create_keepalive_socket, []
    monkeypatch.setattr(
        http_client,
        "_create_keepalive_socket",
        lambda *arguments: sockets.append(create_socket(*arguments)) or sockets[-1],
    )

    def handle_request(_):
        options.append(sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        options.append(sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))
        return make_chat_response("x")

    with MockServer(handle_request) as server:
        call_provider(build_provider("openai", base_url=server.url))
    assert options == [1, 60]


def test_unbounded_response_is_an_error():
    error = capture_provider_error(get_response, "http", MockResponse(body=itertools.repeat(b"x" * 2**20)))
    assert (error.fault, error.retry) == ("bad_reply", False)
    assert "16 MiB" in str(error)


def test_size_limit_counts_decompressed_bytes():
    compressed = gzip.compress(b"x" * (MAX_RESPONSE_BYTES + 1), 1)
    assert (
        capture_provider_error(
            get_response, "http", MockResponse(200, compressed, {"Content-Encoding": "gzip"})
        ).fault
        == "bad_reply"
    )


@pytest.mark.parametrize(
    "mock_response",
    [
        None,
        MockResponse(200, "Par", {"Content-Length": "5", "Connection": "close"}),
        MockResponse(200, "not gzip", {"Content-Encoding": "gzip"}),
        MockResponse(200, "x", {"Content-Length": "many"}),
    ],
)
def test_malformed_response_is_a_retryable_error(mock_response):
    error = capture_provider_error(get_response, "http", mock_response, query={"key": "hidden"})
    assert (error.fault, error.retry) == ("unavailable", True)
    assert "hidden" not in str(error)


def test_refused_connection_is_a_retryable_error():
    server = MockServer(None)
    server.server_close()
    error = capture_provider_error(call_provider, build_provider("openai", base_url=server.url))
    assert (error.fault, error.retry) == ("unavailable", True)
    assert server.url in str(error)


def test_invalid_unicode_is_replaced_or_rejected():
    assert get_response("http", MockResponse(body=b"\xef\xbb\xbfa\xff")).output == "a\ufffd"
    assert (
        get_response("openai", MockResponse(body=b'{"choices":[{"message":{"content":"a\xff"}}]}')).output
        == "a\ufffd"
    )
    assert capture_provider_error(get_response, "openai", make_chat_response("a\ud800")).fault == "bad_reply"


def test_cookies_are_not_shared_between_trials():
    with MockServer(lambda _: MockResponse(headers={"Set-Cookie": "session=1"})) as server:
        # aiohttp keeps no cookies for a bare IP address in any case.
        asyncio.run(
            send_requests(
                build_provider("http", url=server.url.replace("127.0.0.1", "localhost")),
                make_request(),
                make_request(),
            )
        )
    assert [request.headers["cookie"] for request in server.requests] == [None, None]


def test_connection_count_is_unlimited():
    barrier = threading.Barrier(120, timeout=15)

    async def send_concurrently(provider):
        await asyncio.gather(*(provider.send(make_request(), b"") for _ in range(barrier.parties)))
        await provider.close()

    with MockServer(lambda _: MockResponse(body=str(barrier.wait()))) as server:
        asyncio.run(send_concurrently(build_provider("http", url=server.url)))


def test_provider_is_reusable_after_cancellation_and_close():
    with MockServer(
        lambda request: make_chat_response("x", delay_s=30 if request.prompt == "slow" else 0)
    ) as server:
        provider = build_provider("openai", base_url=server.url)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(send_requests(provider, make_request("slow")), 0.1))
        assert call_provider(provider).output == "x"


@pytest.mark.parametrize(
    ("url", "environ", "proxy"),
    [
        ("https://app.invalid", {"HTTPS_PROXY": "proxy:1"}, "http://proxy:1"),
        ("https://app.invalid", {"HTTP_PROXY": "proxy:1"}, None),
        ("https://app.invalid", {"all_proxy": "https://proxy"}, "https://proxy"),
        ("https://app.invalid", {"ALL_PROXY": "proxy", "NO_PROXY": "*"}, None),
        ("https://a.app.invalid:8443", {"ALL_PROXY": "proxy", "no_proxy": "x, .app.invalid"}, None),
        ("http://localhost:8080", {"HTTP_PROXY": "proxy"}, None),
        ("http://[::1]:8080", {"HTTP_PROXY": "proxy"}, None),
    ],
)
def test_proxy_is_selected_from_environment(url, environ, proxy):
    assert address.find_proxy(address.ParsedUrl.parse(url, "url"), environ) == proxy


def test_call_uses_proxy_with_credentials(monkeypatch):
    # Both servers are on this machine, which is otherwise never proxied.
    monkeypatch.setattr(address, "_LOOPBACK", re.compile("nothing"))
    with (
        MockServer(lambda _: MockResponse(body="direct")) as app,
        MockServer(lambda _: MockResponse(body="proxied")) as proxy,
    ):
        provider = build_provider(
            "http", url=app.url, environ={"HTTP_PROXY": proxy.url.replace("//", "//me:pw@")}
        )
        assert call_provider(provider).output == "proxied"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
    assert provider.credentials() == ["pw"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_private_certificate_is_trusted_only_through_ssl_cert_file(tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with MockServer(lambda _: MockResponse(body="x"), tls) as server:
        for environ in ({}, {"SSL_CERT_FILE": str(tmp_path / "absent")}):
            error = capture_provider_error(
                call_provider, build_provider("http", url=server.url, environ=environ)
            )
            assert (error.fault, "SSL_CERT_FILE" in str(error)) == ("blocked", True)
        trusting = build_provider("http", url=server.url, environ={"SSL_CERT_FILE": str(tmp_path / "cert")})
        assert call_provider(trusting).output == "x"


def test_provider_setup_does_not_import_aiohttp():
    script = (
        "import sys; from errorbar.providers import PROVIDERS;"
        "list(map(PROVIDERS.find, PROVIDERS.get_names()));"
        "PROVIDERS.find('openai')(model='m').setup(None, {}); sys.exit('aiohttp' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
