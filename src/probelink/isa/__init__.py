"""Instruction length and branch decoding for each instruction set."""
