"""Text-based dylib stubs (.tbd files)."""
