"""Readers and writers of file formats. They contain no policy, so all commands share them."""
