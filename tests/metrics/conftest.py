import pytest
from support.metric_project import MetricProject


@pytest.fixture(params=["baseline", "git", "git with history", "diff"])
def gate(request, project, tmp_path_factory):
    """A project for each way to compare a head with a base."""
    return MetricProject(project, tmp_path_factory.mktemp("external"), request.param)


@pytest.fixture
def create_gate(project, tmp_path_factory):
    return lambda mode: MetricProject(project, tmp_path_factory.mktemp("external"), mode)
