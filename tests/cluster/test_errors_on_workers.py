"""Errors are attributed, charged and limited on a cluster as they are locally."""

import json

import pytest
from support.cluster import DaskTestCluster
from support.project import make_scripts
from support.server import MockResponse

CHECKS = {"assert": [{"type": "contains", "value": "yes"}]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskTestCluster(tmp_path_factory.mktemp("dask")) as dask_cluster:
        yield dask_cluster.start_cluster("a", "b")


def get_error_counts(project, result):
    lines = map(json.loads, (project.directory / result.json["run"]["path"]).read_text().splitlines())
    return {
        line["case"]: (line["outcome"], line.get("failed_attempts", 0), line.get("retried_errors", 0))
        for line in lines
        if line["kind"] == "trial"
    }


def test_resume_on_workers_keeps_system_errors_and_error_counts(cluster, project):
    statuses = {"flaky": [500, 200], "broken": [500, 500, 200], "limited": [500, 429, 200]}
    with cluster.create_mock_server(
        lambda request: MockResponse(statuses[request.json["q"]].pop(0), "yes")
    ) as server:
        provider = {"type": "http", "url": server.url, "retries": 1, "body": {"q": "{{ q }}"}, "version": "1"}
        tests = [{"id": name, "vars": {"q": name}} for name in statuses]
        project.write_suite(providers=[provider], defaults=CHECKS, tests=tests)
        cluster.run(project)
        counts = get_error_counts(project, cluster.run(project, "--resume"))
        assert counts == {"flaky": ("pass", 1, 0), "broken": ("error", 2, 0), "limited": ("pass", 1, 1)}
        counts = get_error_counts(project, cluster.run(project))
    assert counts == {"flaky": ("pass", 1, 0), "broken": ("pass", 2, 0), "limited": ("pass", 1, 0)}


def test_max_cost_includes_failed_calls_on_workers(cluster, project):
    project.write_scripted_suite(make_scripts(20, "E"), {"price": {"call": 0.5}})
    assert (cluster.run(project, "--max-cost", 2).code, len(project.calls)) == (3, 4)


def test_timed_out_sync_functions_count_against_concurrency_over_all_workers(cluster, project):
    project.write(
        "slow.py",
        """
        import pathlib, time
        LOG = pathlib.Path(__file__).with_name("calls.log")
        def answer(request):
            for event, seconds in (("start", 0.4), ("end", 0)):
                with LOG.open("a") as log:
                    log.write(event + "\\n")
                time.sleep(seconds)
        """,
    )
    provider = {"type": "python", "function": "slow.py:answer", "timeout_s": 0.05, "concurrency": 1}
    project.write_suite(providers=[provider], defaults=CHECKS, tests=[{"vars": {"n": n}} for n in range(4)])
    assert cluster.run(project).variant["errored"] == 4
    assert project.calls == ["start", "end"] * 4
