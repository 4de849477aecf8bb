"""The compressed-tensors format, as llm-compressor writes it."""
