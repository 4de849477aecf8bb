"""A checkpoint's files: finding them, and reading their config and tensors."""
