"""How much of the machine this process may use. Threads and caches are sized by it."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .parallel import cpu_count

# How many ranks run on this machine, as torchrun, DeepSpeed, Open MPI, MPICH and MVAPICH tell it.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Share(NamedTuple):
    """One process's part of the machine."""

    cores: int
    memory: int  # In bytes.


def share_of_machine(workers: int | None = None) -> Share:
    """The cores and memory for work that every rank does, within the container's limits. `workers` sets the cores."""
    ranks = local_ranks()
    return Share(workers or max(1, cpu_count() // ranks), memory_limit() // ranks)


def local_ranks() -> int:
    """The ranks of this job that run on this machine."""
    counts = [os.environ.get(name, "") for name in _LOCAL_RANKS]
    counts.append(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").partition(",")[0].partition("(")[0])  # As "8(x4),2".
    return next((int(count) for count in counts if count.isdecimal() and int(count)), 1)


def memory_limit() -> int:
    """The machine's memory in bytes, or the limit of the container or the Slurm job if that is less."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # Version 2, and version 1.
            name, path = "memory.limit_in_bytes" if controllers else "memory.max", PurePosixPath(group.lstrip("/"))
            texts = (_text_of(_CGROUPS / controllers / folder / name) for folder in (path, *path.parents))
            limits += [int(text) for text in texts if text.isdecimal()]
    return int(min(limits))


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
