"""Fitting a conversation to a chat template, by what probes of the template show."""
