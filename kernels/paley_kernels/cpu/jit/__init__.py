"""From a kernel in Python to machine code for this processor."""
