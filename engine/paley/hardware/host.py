"""What this process may really use of the machine, inside a container too."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from paley.errors import LoadError

CGROUPS = Path("/sys/fs/cgroup")
NODES = Path("/sys/devices/system/node")
MEMBERSHIP = Path("/proc/self/cgroup")
# A group's limit, and the keys of memory.stat that cannot give way, in versions 2 and 1. Above memory.high a group is
# throttled almost to a stop. Its page cache, where the checkpoint now lies, does give way, but for shared memory.
MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory.high": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def check_platform() -> None:
    if sys.platform == "win32":
        raise LoadError("Paley runs on Linux and macOS. On Windows, use WSL 2 or Docker.")


def usable_cores() -> int:
    """Physical cores: a second thread on one only splits its vector units."""
    import psutil

    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    limits = [allowed, psutil.cpu_count(logical=False) or logical]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def numa_nodes(rank: int = 0, ranks: int = 1) -> list[frozenset[int]]:
    """The usable CPUs of each NUMA node that has any. Nothing, unless there are several such nodes.

    Where the numbers divide, each of `ranks` gets nodes of its own, or shares just one.
    """
    nodes = []
    try:
        for listing in NODES.glob("node[0-9]*/cpulist"):
            spans = [span.split("-") for span in listing.read_text().replace(",", " ").split()]
            cpus = frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
            nodes.append(cpus & os.sched_getaffinity(0))
    except (OSError, ValueError):  # hidden by a sandbox
        return []
    nodes = sorted(filter(None, nodes), key=min)
    if len(nodes) < 2:
        return []
    if len(nodes) % ranks and ranks % len(nodes):
        return nodes
    return nodes[rank * len(nodes) // ranks :][: max(len(nodes) // ranks, 1)]


def free_memory() -> int:
    import psutil

    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, held in MEMORY_LIMITS.items():
            with suppress(OSError, ValueError):  # absent, or "max"
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                limits.append(int((group / limit).read_text()) - sum(int(usage.get(key, 0)) for key in held))
    return max(min(limits), 0)


def allow_many_connections() -> None:
    """Each open request holds a descriptor, and the usual soft limit, 1024 or 256, is below the queue's."""
    import resource  # Windows has none, and must get as far as `check_platform`.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in versions 2 and 1."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / (controller if controllers else "") / level for level in (group, *group.parents))
