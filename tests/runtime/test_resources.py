import tempfile
from pathlib import Path

import psutil
import pytest

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime import resources

MB = 1_000_000


@pytest.fixture(autouse=True)
def unread_quotas():
    resources._container_cores.cache_clear()
    yield
    resources._container_cores.cache_clear()


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    def install(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")

    return install


def test_sizes_are_written_with_three_digits():
    sizes = [0, 999, 1000, 999_600, 1_234_000_000, 800 * 10**9]
    assert list(map(resources.format_bytes, sizes)) == ["0 B", "999 B", "1 kB", "1 MB", "1.23 GB", "800 GB"]


def test_limits_of_an_ancestor_group_count(control_groups, caplog):
    control_groups(
        "0::/job/step",
        {
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
            "job/memory.max": 100 * MB,
            "job/memory.current": 90 * MB,
            "job/memory.stat": f"anon 1\nactive_file {30 * MB}\ninactive_file {40 * MB}",
            "job/cpu.max": "50000 100000",
        },
    )
    assert resources.total_memory() == 100 * MB
    assert resources.host_budget(Params.parse()) == 60 * MB
    assert resources.host_budget(Params.parse({"host_memory": "90MB"})) == 90 * MB
    assert resources.host_budget(Params.parse({"host_memory": "1TB"})) == 60 * MB
    assert "host_memory=1 TB is more than the 100 MB that this machine has" in caplog.text
    assert resources.thread_count(Params.parse()) == 1
    assert resources.thread_count(Params.parse({"num_threads": 5})) == 5


def test_version_1_limits_count_when_the_container_sees_only_its_own_group(control_groups):
    control_groups(
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 50 * MB,
            "memory/memory.usage_in_bytes": 30 * MB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert resources.host_budget(Params.parse()) == 30 * MB
    assert resources.thread_count(Params.parse()) == 1


def test_without_control_groups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "absent")
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    assert resources.total_memory() == psutil.virtual_memory().total
    assert resources.thread_count(Params.parse()) == psutil.cpu_count()


def test_the_scratch_folder_is_made_or_refused(tmp_path):
    assert resources.scratch_folder(Params.parse()) == Path(tempfile.gettempdir())
    assert resources.scratch_folder(Params.parse({"scratch_dir": tmp_path / "a" / "b"})).is_dir()
    (tmp_path / "file").touch()
    with pytest.raises(ParameterError, match=r"scratch_dir=.*not a folder"):
        resources.scratch_folder(Params.parse({"scratch_dir": tmp_path / "file"}))
