"""Link-time optimization of LLVM bitcode. The package is imported only if an input is bitcode."""
