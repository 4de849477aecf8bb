"""Several engines behind one front end, on Ray Serve. Only `--replicas` and `--ray-address` import this."""

import os

# Ray reads these when it is imported, and its processes inherit them.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It would report an ordinary SIGTERM as a crash.
os.environ.setdefault("RAY_worker_niceness", "0")  # By default any other program starves the engines.
