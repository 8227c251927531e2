"""Builds the relocatable archive, which holds probelink and its own Python. docs/install.md describes its contents."""


class BuildError(Exception):
    """The archive cannot be built. The message gives the cause."""
