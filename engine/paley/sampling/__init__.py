"""From logits to tokens: each request's edits, its grammar and the draw."""
