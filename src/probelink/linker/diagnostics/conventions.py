"""Explains the undefined symbols that a compiler generates, or that a language's runtime library defines."""

lazy from probelink.linker.diagnostics.source_names import SourceName

VTABLE_PREFIX, TYPEINFO_PREFIX = "__ZTV", "__ZTI"
OBJC_CLASS_PREFIXES = "_OBJC_CLASS_$_", "_OBJC_METACLASS_$_"
CXX_RUNTIME_PREFIXES = (
    *("__ZSt", "__ZNSt", "__ZNKSt", "__ZTVSt", "__ZTVNSt", "__ZTISt", "__ZTINSt", "__ZTVN10__cxxabiv1"),
    *("__Znw", "__Zna", "__Zdl", "__Zda", "___gxx_personality_", "___dynamic_cast", "___cxa_"),
)
LIBSYSTEM_CXA_NAMES = "___cxa_atexit", "___cxa_finalize", "___cxa_finalize_ranges", "___cxa_thread_atexit"
OBJC_RUNTIME_PREFIXES = "_objc_", "__objc_empty_", "___objc_personality_"


def explain_missing_runtime(name: SourceName, library_names: set[str]) -> str:
    """Return a hint if `name` belongs to a runtime library that is not among `library_names`, or else ""."""

    def is_linked(*prefixes: str) -> bool:
        return any(library_name.startswith(prefixes) for library_name in library_names)

    symbol_name = name.symbol_name
    is_cxx_runtime = symbol_name.startswith(CXX_RUNTIME_PREFIXES) and symbol_name not in LIBSYSTEM_CXA_NAMES
    if is_cxx_runtime and not is_linked("libc++", "libstdc++"):
        return "the link has no C++ standard library; link with clang++, or add -lc++"
    if symbol_name.startswith(OBJC_RUNTIME_PREFIXES) and not is_linked("libobjc"):
        return "the link has no Objective-C runtime library; add -lobjc"
    return ""


def explain_compiler_symbol(name: SourceName, defined_names: list[SourceName]) -> str:
    """Return a hint that says which source code emits `name`, or "" if it is an ordinary function or variable."""
    symbol_name = name.symbol_name
    if symbol_name.startswith(OBJC_CLASS_PREFIXES):
        class_name = symbol_name.partition("$_")[2]
        return f"no input has the @implementation of {class_name}; add its source file, library or framework"
    if not name.is_mangled or not symbol_name.startswith((VTABLE_PREFIX, TYPEINFO_PREFIX)):
        return ""
    if symbol_name.startswith(CXX_RUNTIME_PREFIXES) or symbol_name[len(VTABLE_PREFIX)].islower():  # not a user's class
        return ""
    class_name, vtable_name = name.text.partition(" for ")[2], VTABLE_PREFIX + symbol_name[len(VTABLE_PREFIX) :]
    if any(other.symbol_name == vtable_name for other in defined_names):
        return f"the vtable of {class_name} is defined without its typeinfo, as it is when compiled with -fno-rtti"
    return (
        f"it is emitted with the key function of {class_name}, which is the first virtual function that is neither "
        "inline nor pure; check that this function is defined and linked"
    )
