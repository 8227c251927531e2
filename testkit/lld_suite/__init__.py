"""Runs lld's Mach-O tests with ld64.lld as the control and with probelink, and compares the two runs.

docs/lld-suite.md describes the method and the results.
"""
