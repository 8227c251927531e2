"""Demangling of C++, Rust and Swift symbol names."""

from functools import cache
lazy import subprocess

lazy import pycxxfilt

# The demangler also accepts type encodings, so without this filter the symbol `f` would become `float`.
MANGLED_PREFIXES = ("_Z", "__Z", "___Z", "____Z", "_R", "__R")
MAX_SYMBOL_LENGTH = 8192  # the demangler is recursive, so a much longer name could overflow the stack
LEGACY_RUST_HASH_PREFIX, LEGACY_RUST_SUFFIX_LENGTH = "17h", 20  # 16 hexadecimal digits and `E` follow the prefix
RUST_ESCAPES = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}
# Swift 5, Swift 4.2 and Embedded Swift, each with Mach-O's leading underscore.
SWIFT_PREFIXES = ("_$s", "_$S", "_$e")
SWIFT_DEMANGLER_TIMEOUT_SECONDS = 10


def demangle(name: str) -> str:
    """Return the demangled form of `name`, or `name` if it is not mangled. Mach-O's leading underscore is optional."""
    if not name.startswith(MANGLED_PREFIXES):
        return name
    try:
        return pycxxfilt.demangle(name.removeprefix("_") if name.startswith(("__Z", "__R")) else name) or name
    except ValueError:
        return name


def demangle_symbol(name: str) -> str:
    """Return the Mach-O symbol `name` as it appears in source code if it is mangled, or else `name`."""
    if not name.startswith("__") or len(name) > MAX_SYMBOL_LENGTH:
        return name
    text = demangle(name)
    # A legacy Rust name is an Itanium name whose components have escapes, and whose last component is a hash.
    if text != name and name[-LEGACY_RUST_SUFFIX_LENGTH:].startswith(LEGACY_RUST_HASH_PREFIX) and name.endswith("E"):
        return "::".join(map(unescape_rust_component, text.split("::")))
    return text


@cache
def demangle_swift_symbol(name: str) -> str:
    """Return the output of the toolchain's `swift-demangle` for `name`, or `name` if that tool is missing or fails."""
    command = ["swift-demangle", "--compact", name]
    try:
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=SWIFT_DEMANGLER_TIMEOUT_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        return name
    return output.decode(errors="replace").removesuffix("\n") or name


def unescape_rust_component(component: str) -> str:
    parts = component.replace("..", "::").removeprefix("_" if component.startswith("_$") else "").split("$")
    try:
        parts[1::2] = [RUST_ESCAPES.get(code) or chr(int(code.removeprefix("u"), 16)) for code in parts[1::2]]
    except ValueError, OverflowError:
        return component
    return "".join(parts)
