"""Speculative decoding: drafting tokens, and checking them in one step."""
