"""Running compiled kernels: the thread pool, and recorded steps."""
