from paley_kernels.triton.compat import settle as repair  # noqa: F401
