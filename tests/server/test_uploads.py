"""Run uploads and request validation in the REST API."""

import gzip
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import pytest
from jsonschema import validate
from openapi_spec_validator import validate as validate_spec
from support.project import make_scripts, wait_until
from support.team import ApiClient, BrowserSession, TeamServer

from errorbar.records.server_api import MAX_UPLOAD_BYTES
from errorbar.server.storage import runs
from errorbar.server.storage.errors import PayloadTooLargeError


def test_uploaded_run_round_trips_after_file_cache_is_deleted(api, build_run_file):
    content = build_run_file("one")
    assert api("POST", "/runs", gzip.compress(content), **{"Content-Encoding": "gzip"}).status == 201
    assert api("POST", "/runs", content).status == 200
    shutil.rmtree(api.server.directory / "unpacked")
    assert api("GET", "/runs/one/file").source.encode() == content
    report = api("GET", "/runs/one/report").json
    assert (report["variants"][0]["passed"], report["run"]["path"]) == (3, None)


def test_resumed_run_replaces_upload_and_conflicting_content_returns_409(project, api):
    project.write("c.py", "def check(answer):\n    open('ready').close()\n    return True\n")
    project.write_scripted_suite(
        {"a": "P"}, defaults={"assert": [{"type": "python", "function": "c.py:check"}]}
    )
    run = project.run("--share").json["run"]
    first = Path(run["path"]).read_bytes()
    assert api("POST", "/runs", first.replace(b"FileNotFoundError", b"it was edited")).status == 409
    project.write("ready", "")
    assert project.run("--resume", "--share").code == 0
    assert api("POST", "/runs", first).status == 409
    assert [listing["verdict"] for listing in api("GET", "/runs").json["runs"]] == ["pass"]


def test_invalid_upload_is_rejected_and_leaves_no_files(project, api, build_run_file):
    content = build_run_file("one")
    lines = content.splitlines(keepends=True)
    bodies = [
        *(
            b"",
            b"{}\n",
            b"\xff\xfe\n",
            content[:-1],
            content + b"{",
            b"".join(lines[:-1]),
            b"".join(lines[:1] + lines[2:]),
        ),
        *(
            build_run_file("../up"),
            build_run_file("a\\n"),
            content.replace(b'"suite":"s"', b'"suite":"\\u0000"'),
        ),
        *(content.replace(b'"started":"', b'"started":"x'), content.replace(b"run.v2", b"run.v9")),
        *(
            content.replace(b'"started":"2', b'"started":"9'),
            content.replace(b'"score":1.0', b'"score":-1.0'),
        ),
    ]
    for body in bodies:
        response = api("POST", "/runs", body)
        assert (response.status, str(api.server.directory) in response.source) == (422, False), body
    for body, encoding in ((gzip.compress(content)[:-9], "gzip"), (content, "gzip"), (content, "br")):
        assert api("POST", "/runs", body, **{"Content-Encoding": encoding}).status == 422
    project.write_scripted_suite(make_scripts(51, "P"))
    large_run = Path(project.run("--repeat", 2).json["run"]["path"]).read_bytes()
    assert api("POST", "/runs", large_run.replace(b'"repeat":2', b'"repeat":100000', 1)).status == 413
    assert api("POST", "/runs", b"", **{"Content-Length": str(MAX_UPLOAD_BYTES + 1)}).status == 413
    assert api.list_run_ids() == []
    assert list(api.server.directory.glob("unpacked/draft-*")) == []


def test_gzip_body_over_decompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUN_BYTES", 1 << 20)
    (tmp_path / "packed").write_bytes(gzip.compress(bytes(8 << 20)))
    with pytest.raises(PayloadTooLargeError):
        runs.decompress_upload(tmp_path / "packed", tmp_path / "plain")
    assert (tmp_path / "plain").stat().st_size <= 1 << 20


def test_malformed_requests_return_422_with_error_message(api):
    key = "0" * 32
    for request in (
        ("GET", "/runs?limit=0"),
        ("GET", "/runs?limt=5"),
        ("GET", "/runs/a%00"),
        ("GET", "/baseline"),
        ("PUT", "/baseline?suite=s", {"run": "a", "branch": "b"}),
        ("PUT", "/baseline?suite=s", {"branch": "\0"}),
        ("POST", "/cache/lookup", {"keys": [key] * 101}),
        ("POST", "/cache", {"replies": {key: {"response": 1}}}),
        ("POST", "/cache", b"[" * 100_000),
    ):
        response = api(*request)
        assert (response.status, bool(response.json["error"])) == (422, True), request
    assert api("GET", "/nothing").json == {"error": "Not Found."}


def test_concurrent_uploads_are_all_stored_and_paginated(api, build_run_file):
    names = [f"run-{n:02}" for n in range(20)]
    with ThreadPoolExecutor(25) as pool:
        statuses = list(
            pool.map(lambda name: api("POST", "/runs", build_run_file(name)).status, names + names[:1] * 5)
        )
    assert sorted(statuses) == [200] * 5 + [201] * 20
    listed_ids, cursor = [], ""
    while cursor is not None:
        page = api("GET", f"/runs?limit=7&suite=s{cursor}").json
        listed_ids += [run["id"] for run in page["runs"]]
        cursor = page["next"] and f"&before={page['next']}"
    assert listed_ids == names[::-1]
    assert api.list_run_ids("branch=other") == []


def test_server_kill_keeps_acknowledged_uploads_and_discards_partial_ones(
    create_database, build_run_file, tmp_path
):
    with TeamServer(tmp_path / "data", create_database()) as server:
        api, acknowledged = ApiClient(server, server.create_key("p")), []

        def upload_runs(name):
            try:
                for n in range(1000):
                    assert api("POST", "/runs", build_run_file(f"{name}-{n}")).status == 201
                    acknowledged.append(f"{name}-{n}")
            except OSError, HTTPException:
                pass

        with socket.create_connection(("127.0.0.1", server.port)) as stalled:
            head = f"POST /api/v1/runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.key}\r\n"
            stalled.sendall(f"{head}Content-Length: 999999\r\n\r\n".encode() + build_run_file("half"))
            threads = [threading.Thread(target=upload_runs, args=[f"t{n}"]) for n in range(20)]
            for thread in threads:
                thread.start()
            wait_until(lambda: len(acknowledged) >= 10)
            server.kill()
            for thread in threads:
                thread.join()
        shutil.rmtree(server.directory / "unpacked")
        server.start()
        stored_ids = api.list_run_ids("limit=200")
        assert set(acknowledged) <= set(stored_ids)
        assert "half" not in stored_ids
        for name in stored_ids:
            assert api("GET", f"/runs/{name}/file").source.encode() == build_run_file(name)


def test_admin_can_permanently_delete_run_unless_pinned(server, api, build_run_file):
    name, admin = server.make_unique_name("doomed"), BrowserSession(server, server.ensure_user("admin").name)
    api("POST", "/runs", build_run_file(name)), api("PUT", "/baseline?suite=s", {"run": name})
    assert admin.post(f"{api.pages}/runs/{name}/delete").status == 409
    admin.post(f"{api.pages}/unpin", suite="s")
    assert admin.post(f"{api.pages}/runs/{name}/delete").status == 303
    assert admin.get(f"{api.pages}/runs/{name}").status == 404
    assert list(server.directory.rglob(f"*{name}*")) == []


def test_openapi_document_is_valid_and_matches_docs_and_responses(api, build_run_file):
    spec = api("GET", "/openapi.json").json
    validate_spec(spec)
    assert spec == json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())
    for method, path, body in (
        ("post", "/runs", build_run_file("one")),
        ("put", "/baseline?suite=s", {"run": "one"}),
        *(("get", path, None) for path in ("/health", "/me", "/runs", "/runs/{run}", "/baselines")),
    ):
        response = api(method.upper(), path.format(run="one"), body)
        response_spec = spec["paths"]["/api/v1" + path.partition("?")[0]][method]["responses"][
            str(response.status)
        ]
        validate(response.json, response_spec["content"]["application/json"]["schema"] | spec)
