from paley_kernels.triton.compat import settle as settle
