"""Encodes rows of `Relocs` as Mach-O relocation entries, for -r. The entry point is `dispatch.encode_relocation`."""
