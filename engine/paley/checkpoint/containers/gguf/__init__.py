"""GGUF files, presented under transformers' config keys, tensor names and conventions."""
