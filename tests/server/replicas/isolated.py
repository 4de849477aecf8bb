"""Run a command in a network namespace that has only loopback, and fail if it tried any other address.

python -m tests.server.replicas.isolated COMMAND...
"""

import socket
import subprocess
import sys
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]


def attempts_without_a_route():
    """The kernel counts them, for TCP and UDP and so for name look-ups too."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    ipv6 = Path("/proc/net/snmp6")
    counts = dict(map(str.split, ipv6.read_text().splitlines())) if ipv6.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(counts.get("Ip6OutNoRoutes", 0))


def inside(command):
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))  # Loopback is still down, so this shows that the count works.
    assert attempts_without_a_route() == 1
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    status = subprocess.run(command).returncode
    if attempts := attempts_without_a_route() - 1:
        sys.exit(f"{attempts} attempts to reach an address beyond loopback")
    sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        inside(sys.argv[2:])
    sys.exit(subprocess.run([*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]]).returncode)
