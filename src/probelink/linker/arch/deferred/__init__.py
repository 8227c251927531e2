"""The code through which an image uses a dylib that dyld initializes or loads only at its first use.

- An *activator* calls dyld for one dylib, after which the dylib's flag is set. It preserves every register, because the
  first use may be a GOT load in the middle of a function.
- A *call stub* calls the activator unless the flag is set, and then jumps to the function.
- A *load helper* does the same for one instruction that refers to a GOT slot. That instruction moves to the helper, and
  a branch to the helper replaces it. The helper branches back, so it needs neither a link register nor a stack frame.
"""
