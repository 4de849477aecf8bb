"""A child process that has a private link to its parent, and never outlives it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

# Ctrl-C and service managers signal the whole group, and the parent needs its children while it drains.
GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
# Loading is thousands of small operations. If another process has a core, OpenMP's spinning threads make it crawl.
DEFAULTS = {"OMP_WAIT_POLICY": "passive"}


class Child:
    """Runs the `main` of `module`, in which `attach` gives the other end of `link`, and `orders`."""

    def __init__(self, module: str, orders: object = None) -> None:
        self.link, theirs = socket.socketpair()
        # The child inherits the mask, which covers it until `attach` runs.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
        try:
            # -P keeps the working directory, which may be a checkpoint, off the import path.
            command = [sys.executable, "-P", "-c", f"from {module} import main; main()", str(theirs.fileno()), module]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], bufsize=0, env=DEFAULTS | os.environ
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(orders))

    def end(self, patience: float = 0) -> str:
        """Kills the process unless it exits within `patience` seconds, and says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with self._process:
            self._process.kill()
        if (status := self._process.returncode) >= 0:
            return f"exited with status {status}"
        cause = " (running out of memory is the usual cause)" if status == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-status).name}{cause}"


def attach() -> tuple[socket.socket, Any]:
    """The child's side: its link and its orders."""
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    try:
        orders = pickle.load(sys.stdin.buffer)
    except EOFError:  # The parent has ended already.
        os._exit(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return link, orders


def _end_with_parent() -> None:
    """The parent holds our input open for as long as it lives. This also works mid-load, or in a hung step."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
