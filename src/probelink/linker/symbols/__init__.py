"""Defines synthetic symbols and aliases, and computes the exports and imports."""
