"""Parses the loaded objects into atoms, relocations and unwind entries."""
