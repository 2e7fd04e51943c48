"""The Triton backend: `launch` plans and starts the kernels, which are built from `tiles` and `curves`."""
