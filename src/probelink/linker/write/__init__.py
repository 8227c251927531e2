"""Applies relocations, and writes the output file."""
