"""The limit on open files, which both the server and the load generator outgrow."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    """Each open request holds a descriptor, and the usual soft limit, 1024 or 256, is below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
