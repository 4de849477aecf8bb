"""Quantizing with calibration text, one block at a time."""
