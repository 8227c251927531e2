"""Redirects the references to delayed and lazy dylibs through code that activates the dylib at its first use.

`arch/deferred/` describes that code. dyld binds the imports from a delayed dylib at launch, so they keep their regular
stubs and GOT slots. Those from a lazy dylib get slots in __lazy_load_got, which dyld binds when it loads the dylib.
"""
