import json
import os

import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    exchange_with_server,
    make_request,
)
from support.server import MockResponse, MockServer, make_embeddings_response

from errorbar.records.exchange import Usage

EMBED_REQUEST = make_request(embed=("a", "b"))


def make_embedding_response(*items):
    return MockResponse(body={"data": [{"embedding": vector} | index for vector, index in items]})


def test_request_sends_texts_and_response_has_vectors_and_usage():
    response, request = exchange_with_server(
        "embeddings", make_embeddings_response([1, 0], [0, 0.5]), EMBED_REQUEST, "/v1", dimensions=2
    )
    assert request.path == "/v1/embeddings"
    assert request.json == {"model": "my-model", "dimensions": 2, "input": ["a", "b"]}
    assert json.loads(response.output) == [[1, 0], [0, 0.5]]
    assert response.usage == Usage(input_tokens=10, output_tokens=0)


@pytest.mark.parametrize(
    "mock_response",
    [
        make_embedding_response(([2], {"index": 1}), ([1], {"index": 0})),
        make_embedding_response(([2], {"index": 1}), ([1], {})),
        make_embedding_response(([1], {}), ([2], {})),
    ],
)
def test_vectors_are_in_input_order(mock_response):
    response, _ = exchange_with_server("embeddings", mock_response, EMBED_REQUEST)
    assert (json.loads(response.output), response.usage) == ([[1], [2]], None)


@pytest.mark.parametrize(
    "mock_response",
    [
        make_embeddings_response([1]),
        make_embeddings_response([1], [1, 2]),
        make_embeddings_response([], []),
        make_embeddings_response([1], [None]),
        make_embedding_response(([1], {"index": 1}), ([2], {"index": 1})),
    ],
)
def test_invalid_vector_count_or_shape_is_an_error(mock_response):
    assert (
        capture_provider_error(exchange_with_server, "embeddings", mock_response, EMBED_REQUEST).fault
        == "bad_reply"
    )


def test_environment_key_follows_openai_host_rules():
    with MockServer(lambda _: make_embeddings_response([1], [2])) as server:
        key = {"OPENAI_API_KEY": "k"}
        call_provider(build_provider("embeddings", environ=key, base_url=server.url), EMBED_REQUEST)
        call_provider(
            build_provider("embeddings", environ=key | {"OPENAI_BASE_URL": server.url}), EMBED_REQUEST
        )
        call_provider(
            build_provider("embeddings", base_url=server.url, azure="classic", api_version="1"), EMBED_REQUEST
        )
    assert [request.headers["authorization"] for request in server.requests] == [None, "Bearer k", None]
    assert server.requests[2].path == "/openai/deployments/my-model/embeddings?api-version=1"


def test_embedding_and_chat_providers_reject_wrong_request_type():
    with pytest.raises(ValueError, match="cannot answer a prompt"):
        build_provider("embeddings").prepare(make_request())
    with pytest.raises(ValueError, match="type: embeddings"):
        build_provider("openai").prepare(EMBED_REQUEST)


def test_python_exec_and_http_providers_support_embedding(tmp_path):
    (tmp_path / "bot.py").write_text("import numpy\nembed = lambda request: numpy.eye(len(request.embed))")
    assert json.loads(
        call_provider(build_provider("python", tmp_path, function="bot.py:embed"), EMBED_REQUEST).output
    ) == [
        [1, 0],
        [0, 1],
    ]
    assert json.loads(
        call_provider(build_provider("exec", tmp_path, os.environ, command="cat"), EMBED_REQUEST).output
    )["embed"] == [
        "a",
        "b",
    ]
    assert exchange_with_server("http", MockResponse(), EMBED_REQUEST, body={"in": "{{ embed }}"})[
        1
    ].json == {"in": ["a", "b"]}
