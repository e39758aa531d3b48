import pytest
from action.fake_github_api import API_PREFIX, FakeGitHubApi
from action.fake_runner import FakeActionsRunner
from support.server import MockServer


@pytest.fixture
def api():
    return FakeGitHubApi()


@pytest.fixture
def server(api):
    with MockServer(api) as server:
        yield server


@pytest.fixture
def runner(project, server, tmp_path_factory):
    return FakeActionsRunner(project.directory, tmp_path_factory.mktemp("runner"), server.url + API_PREFIX)
