"""A replayed call makes no TLS handshake, so a change in the client's TLS settings is a miss."""

import shutil
import ssl
import subprocess

import httpx2
import pytest
from support.server import MockServer, make_chat_response

from errorbar.providers.capture.tls_settings import digest_tls_settings

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")

APP = """
import asyncio, json, pathlib, ssl, aiohttp, httpx2, urllib3

CA_FILE, CLIENT_FILE = (str(pathlib.Path(__file__).with_name(name)) for name in ("ca.pem", "client.pem"))

def create_context():
    context = ssl.create_default_context(cafile=CA_FILE)
    context.load_cert_chain(CLIENT_FILE)
    return context

async def post_with_aiohttp(body):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=create_context())) as session:
        return await (await session.post(URL, json=body)).text()

def answer(request):
    body = {"model": "a", "messages": [{"role": "user", "content": "q"}]}
    match request.vars["client"]:
        case "httpx":
            return httpx2.Client(verify=create_context()).post(URL, json=body).text
        case "aiohttp":
            return asyncio.run(post_with_aiohttp(body))
    pool = urllib3.PoolManager(ca_certs=CA_FILE, cert_file=CLIENT_FILE, retries=False)
    return pool.request("POST", URL, json=body).data.decode()
"""
CLIENT_NAMES = ("httpx", "aiohttp", "urllib3")


def create_certificate(path):
    """Write a self-signed certificate with its private key to `path`, and return the file's text."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout - "
        f"-subj /CN={path.stem} -addext subjectAltName=IP:127.0.0.1"
    )
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path.read_text()


@pytest.mark.parametrize("edited_file", ["README.md", "ca.pem", "client.pem"])
def test_head_with_a_wrong_certificate_is_not_replayed(repository, tmp_path_factory, edited_file):
    project, directory = repository.project, tmp_path_factory.mktemp("certificates")
    for name in ("ca.pem", "client.pem"):
        project.write(name, create_certificate(directory / name))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=directory / "client.pem")
    tls.load_cert_chain(directory / "ca.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    with MockServer(lambda request: make_chat_response("yes"), tls) as server:
        project.write("app.py", f"URL = '{server.url}/v1/chat/completions'\n{APP}")
        project.write_suite(
            providers=[{"id": "app", "type": "python", "function": "app.py:answer", "retries": 0}],
            defaults={"assert": [{"type": "contains", "value": "yes"}]},
            tests=[{"id": name, "vars": {"client": name}} for name in CLIENT_NAMES],
        )
        repository.run_git("init", "-b", "main")
        repository.commit()
        repository.run_git("checkout", "-b", "change")
        project.write(edited_file, create_certificate(directory / "other.pem"))
        result = repository.run_gate("--repeat", 1)
    expected_count = len(CLIENT_NAMES) if edited_file == "README.md" else 0
    replayed_count = result.json["git"]["bases"][0]["replay"]["cases"]
    assert (replayed_count, result.variant["passed"]) == (expected_count, expected_count)
    assert len(server.requests) == len(CLIENT_NAMES)


def test_default_contexts_are_equal_and_differ_from_an_unverified_one():
    first, second, unverified = (
        digest_tls_settings(httpx2.create_ssl_context(verify)) for verify in (True, True, False)
    )
    assert first == second != unverified
