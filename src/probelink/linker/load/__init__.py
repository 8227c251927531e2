"""Finds and opens the inputs, and resolves their symbols."""
