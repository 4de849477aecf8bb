"""Paley's engine."""
