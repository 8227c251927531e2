"""The Mach-O format."""
