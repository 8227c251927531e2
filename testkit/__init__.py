"""Provides the packages, workloads, Mach-O loader and structural diff that the tests and benchmarks share."""
