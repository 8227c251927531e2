"""Benchmarks that compare probelink with the corresponding LLVM and Apple tools."""
