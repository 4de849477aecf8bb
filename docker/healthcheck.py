"""The image's health check: exit with 0 if the server in process 1, or in the one named, is ready.

It reads the server's own flags, so it follows --host, --port and HTTPS however they were set.
"""

import os
import sys

import httpx
import psutil

from paley_server.options import flags

command = psutil.Process(int(sys.argv[1]) if sys.argv[1:] else 1).cmdline()
http = flags.read(command[command.index("serve") + 1 :], os.environ)[0].http
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
url = httpx.URL(scheme="https" if http.ssl_certfile else "http", host=host, port=http.port, path="/health")
try:
    # The certificate names the public host, not this one.
    reply = httpx.get(url, verify=False, trust_env=False)
except httpx.TransportError as error:
    sys.exit(f"{url}: {error}")
sys.exit(0 if reply.status_code == 200 else reply.text)
