"""The text output of `perf script`."""
