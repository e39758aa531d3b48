"""Runs against git on a real Dask cluster, whose worker has a clone of its own."""

import os
import shutil

import pytest
from support.cluster import DaskTestCluster
from support.project import make_scripts

PASSING = make_scripts(6, "P")


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The worker's directory, and a directory on its `PYTHONPATH`."""
    root = tmp_path_factory.mktemp("worker")
    return root / "clone", root / "external"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, directories):
    with DaskTestCluster(tmp_path_factory.mktemp("dask")) as dask_cluster:
        dask_cluster.start_cluster()
        clone, external = directories
        python_path = os.pathsep.join(filter(None, [str(external), os.environ.get("PYTHONPATH")]))
        dask_cluster.add_workers("a", env={"ERRORBAR_WORKER_DIR": str(clone), "PYTHONPATH": python_path})
        yield dask_cluster


@pytest.fixture
def clone(directories):
    yield directories[0]
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def test_worker_runs_the_clients_merge_base_although_its_own_ref_has_moved(
    cluster, repository, project, clone
):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c3": "F"})
    repository.commit()
    shutil.copytree(project.directory, clone)
    repository.run_git("-C", str(clone), "branch", "-f", "main", "HEAD")
    result = cluster.run(project, "--against", "git:main")
    assert (result.code, result.comparison["broken"]) == (1, ["c3"])
    outputs = {(trial["variant"], trial["output"]) for trial in project.read_trials("c3")}
    assert outputs == {("bot", "wrong"), ("bot@base", "yes indeed")}
    base_calls = result.json["git"]["bases"][0]["provider"]["calls"]
    assert result.variant["provider"]["calls"] + base_calls == len(repository.pop_calls())


def test_worker_without_the_merge_base_is_rejected_before_any_call(cluster, repository, project, clone):
    repository.create_main(PASSING)
    shutil.copytree(project.directory, clone, ignore=shutil.ignore_patterns(".git"))
    result = cluster.run(project, "--against", "git:main")
    assert (result.code, repository.pop_calls()) == (2, [])
    assert "needs a git clone" in result.err


def test_worker_that_imports_head_from_another_checkout_is_rejected(
    cluster, repository, project, clone, directories
):
    project.write("src/rules/limits.py", "LIMIT = 1\n")
    repository.create_main(PASSING)
    project.write("src/rules/limits.py", "LIMIT = 2\n")
    shutil.copytree(project.directory, clone)
    shutil.copytree(project.directory / "src", directories[1])
    result = cluster.run(project, "--against", "git:main")
    assert (result.code, repository.pop_calls()) == (2, [])
    assert "would run head's code" in result.err


def test_access_to_heads_tree_on_a_worker_is_an_error_verdict(cluster, repository, project, clone):
    repository.create_main(PASSING)
    source = (project.directory / "bot.py").read_text()
    read_head = f"    if key == 'c5':\n        open({str(clone)[::-1]!r}[::-1] + '/scripts.json').close()\n"
    project.write("bot.py", source.replace('    if step == "E":', read_head + '    if step == "E":'))
    repository.merge_into_main()
    shutil.copytree(project.directory, clone)
    result = cluster.run(project, "--against", "git:main", "-j", "1")
    assert result.json["verdict"] == "error"
    assert "on the worker" in result.json["summary"]
