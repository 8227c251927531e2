"""Builds the tables of the __LINKEDIT segment."""
