"""The Triton back end: `launch` plans and starts the kernels, which apply `ebr_kernels.maths` to `tiles`."""
