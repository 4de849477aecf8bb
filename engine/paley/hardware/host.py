"""What this process may really use of the machine, inside a container too."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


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


def free_memory() -> int:
    import psutil

    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # absent, or "max"
                # The group's page cache, where the checkpoint now lies, gives way when memory is needed.
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                limits.append(int((group / limit).read_text()) - int(usage[held]))
    return min(limits)


def allow_many_connections() -> None:
    """Each open request holds a descriptor, and the usual soft limit, 1024 or 256, is below the queue's."""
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
