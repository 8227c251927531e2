"""LLVM bitcode: the parts of a file that a linker reads, and the ThinLTO index files that it writes."""
