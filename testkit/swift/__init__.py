"""Compiles Swift for Apple's targets on Linux, and runs the linked programs. See docs/swift.md."""
