"""The DWARF debugging format."""
