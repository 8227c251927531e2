"""Reads, checks and repairs pseudo probes, and converts perf samples into sample profiles."""
