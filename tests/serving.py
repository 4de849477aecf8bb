"""A real `paley serve` for a test. The benchmarks start theirs the same way."""

from benchmarks.serving import NAME, PALEY, Server, StartFailed, free_port, serve, wait_for

__all__ = ["NAME", "PALEY", "Server", "StartFailed", "free_port", "serve", "wait_for"]
