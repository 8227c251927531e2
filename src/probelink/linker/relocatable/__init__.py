"""Implements -r: writes the linked atoms and symbols as one object file, which is the input of a later link."""
