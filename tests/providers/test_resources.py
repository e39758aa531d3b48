import asyncio
import os
import sys

import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    make_request,
    send_requests,
)

from errorbar.processes import resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ceilings need Linux")


def make_python_provider(code, **ceiling):
    command = [sys.executable, "-S", "-c", f"import mmap, os, time\n{code}"]
    return build_provider("exec", command=command, resources={"ceiling": ceiling})


def test_memory_ceiling_includes_child_processes():
    error = capture_provider_error(
        call_provider,
        make_python_provider("os.fork(); held = b'x' * (40 << 20); time.sleep(15)", memory_mb=64),
    )
    assert error.fault == "crash"
    assert "ceiling of 64" in str(error)


def test_memory_ceiling_excludes_reserved_memory_and_counts_shared_pages_once():
    code = "space = mmap.mmap(-1, 1 << 29); held = b'x' * (40 << 20); os.fork(); time.sleep(0.25)"
    assert call_provider(make_python_provider(code, memory_mb=64)).output == ""


def test_trials_are_pinned_to_separate_cpus_and_parent_affinity_is_restored():
    parent_cpus = os.sched_getaffinity(0)
    provider = make_python_provider("print(*os.sched_getaffinity(0))", cpus=1)

    async def run_two_trials():
        return await asyncio.gather(
            send_requests(provider, make_request()), send_requests(provider, make_request())
        )

    used = {int(response.output) for [response] in asyncio.run(run_two_trials())}
    assert (len(used), os.sched_getaffinity(0)) == (min(2, len(parent_cpus)), parent_cpus)


def test_invalid_or_unenforceable_ceiling_is_rejected(make_shell_provider, monkeypatch):
    with pytest.raises(ValueError, match="above the ceiling"):
        make_shell_provider("cat", resources={"floor": {"cpus": 2}, "ceiling": {"cpus": 1}})
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(ValueError, match="only on Linux"):
        make_shell_provider("cat", resources={"ceiling": {"memory_mb": 64}})


@pytest.mark.parametrize("name", ["memory_mb", "cpus"])
def test_host_below_resource_floor_is_rejected(make_shell_provider, name):
    make_shell_provider("cat", resources={"floor": {"memory_mb": 1}}).check_host()
    provider = make_shell_provider("cat", resources={"floor": {name: 10**9}})
    with pytest.raises(ValueError, match=f"floor is {name} 1000000000"):
        provider.check_host()


@pytest.mark.parametrize(
    ("cgroup_line", "mount", "limits", "unlimited"),
    [
        (
            "0::/box/a/b",
            "cgroup2 cgroup2 rw",
            {"memory.max": 2**26, "cpu.max": "50000 100000"},
            {"memory.max": "max", "cpu.max": "max 100000"},
        ),
        (
            "4:cpu,memory:/box/a/b",
            "cgroup cgroup rw,cpu,memory",
            {"memory.limit_in_bytes": 2**26, "cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000},
            {"memory.limit_in_bytes": 2**63, "cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000},
        ),
    ],
)
def test_parent_cgroup_limits_apply(tmp_path, cgroup_line, mount, limits, unlimited):
    (tmp_path / "cgroup").write_text(cgroup_line)
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 /box {tmp_path} rw shared:1 - {mount}")
    for directory, files in (("a", limits), ("a/b", unlimited)):
        (tmp_path / directory).mkdir()
        for name, value in files.items():
            (tmp_path / directory / name).write_text(f"{value}\n")
    assert (resources.get_available_memory_mb(tmp_path), resources.get_available_cpus(tmp_path)) == (64, 0.5)


def test_floor_variant_has_lower_ceiling_and_distinct_cache_key(make_shell_provider):
    provider = make_shell_provider(
        "echo a", resources={"floor": {"memory_mb": 64}, "ceiling": {"memory_mb": 99, "cpus": 1}}
    )
    lowered = provider.copy_with_minimum_resources()
    assert provider.describe_harness()["resource_ceiling"] == "cpus 1, memory_mb 99"
    assert lowered.describe_harness()["resource_ceiling"] == "cpus 1, memory_mb 64"
    assert call_provider(lowered).output == "a"
    assert get_cache_key(lowered) != get_cache_key(provider) != get_cache_key(make_shell_provider("echo a"))
    assert make_shell_provider("cat", resources={"floor": {"cpus": 1}}).copy_with_minimum_resources() is None


def test_every_provider_type_reports_harness_settings(make_shell_provider):
    for provider in (
        make_shell_provider("cat"),
        build_provider("openai"),
        build_provider("python", function="json:dumps"),
    ):
        harness = provider.describe_harness()
        assert harness["isolation"]
        assert harness["resource_floor"] == harness["resource_ceiling"] == "none"
