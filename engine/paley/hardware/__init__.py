"""The machine: its devices, cores, memory and processes."""
