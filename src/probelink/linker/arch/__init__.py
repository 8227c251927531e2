"""Architecture-specific code: relocation decoding and encoding, and the instructions that the linker synthesizes."""
