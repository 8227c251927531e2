"""Reads XRay traces: rebuilds calls from a log's events, and computes statistics and other formats from the calls."""
