"""A process's share of the machine."""

import pytest

from lm_dataloader.util import resources


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores, and control groups that the test writes."""
    for name in (*resources._LOCAL_RANKS, "SLURM_STEP_TASKS_PER_NODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(resources, "cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "value", "cores"),
    [("LOCAL_WORLD_SIZE", "8", 8), ("LOCAL_WORLD_SIZE", "100", 1), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 16)],
)
def test_local_ranks_divide_the_cores(machine, monkeypatch, name, value, cores):
    assert resources.share_of_machine().cores == 64
    monkeypatch.setenv(name, value)
    assert resources.share_of_machine().cores == cores
    assert resources.share_of_machine(workers=3).cores == 3


@pytest.mark.parametrize(
    ("own", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")]
)
def test_ranks_divide_the_least_limit_of_the_groups_above(machine, monkeypatch, own, file):
    (machine / "own").write_text(f"3:cpu:/other\n{own}\n")
    (machine / "job/step").mkdir(parents=True)
    (machine / "job/step/memory.max").write_text("max\n")
    (machine / file).parent.mkdir(exist_ok=True)
    (machine / file).write_text("8000000\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert resources.share_of_machine().memory == 1_000_000
