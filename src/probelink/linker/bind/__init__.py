"""Scans relocations, creates GOT slots and stubs, and assigns dylib ordinals."""
