"""What `paley inspect`, `paley quantize` and `paley eval` do."""
