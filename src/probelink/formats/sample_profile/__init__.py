"""LLVM's probe-based sample profiles, which are the input of `clang -fprofile-sample-use`."""
