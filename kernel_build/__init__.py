"""Compiles the kernels: the modules under src/ that import `cython`. See docs/kernels.md."""
