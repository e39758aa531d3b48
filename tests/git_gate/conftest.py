import pytest
from support.git_project import GitProject


@pytest.fixture
def repository(project, tmp_path_factory):
    return GitProject(project, tmp_path_factory.mktemp("external"))
