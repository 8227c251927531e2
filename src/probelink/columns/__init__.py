"""Typed arrays and tables, and the hashing, sorting and threading primitives that all kernels use."""
