"""Builds the host: a static Linux executable whose symbol `darwinNAME` implements libSystem's symbol `NAME`."""

import hashlib
import re
from functools import cache, partial
from pathlib import Path

from testkit import tools
from testkit.packages import get_cached_directory

SOURCE_DIRECTORY = Path(__file__).parent
_TARGET_OPTIONS = {
    "x86_64": ["--target=x86_64-linux-gnu"],
    "arm64": ["--target=aarch64-linux-gnu"],
    "arm64e": ["--target=aarch64-linux-gnu", "-march=armv8.3-a", "-DHAS_POINTER_AUTHENTICATION"],
}
_JUMP_MNEMONICS = {"x86_64": "jmp", "arm64": "b"}


def _generate_forwarders(arch):
    """Return assembly code that defines each function in forwarded.txt as a jump to its glibc equivalent."""
    lines = []
    for entry in re.sub(r"#.*", "", (SOURCE_DIRECTORY / "forwarded.txt").read_text()).split():
        darwin_name, _, linux_name = entry.partition("=")
        symbol = f"darwin_{darwin_name}"
        lines.append(f".globl {symbol}\n{symbol}: {_JUMP_MNEMONICS[arch]} {linux_name or darwin_name}\n")
    return "".join(lines)


def _compile_host(arch, output_directory):
    base_arch = "arm64" if arch == "arm64e" else arch
    (output_directory / "forwarders.s").write_text(_generate_forwarders(base_arch))
    sources = [*sorted(SOURCE_DIRECTORY.glob("*.c")), SOURCE_DIRECTORY / f"{base_arch}.s", "forwarders.s"]
    options = [*_TARGET_OPTIONS[arch], "-O1", "-Wall", "-Werror", "-D_GNU_SOURCE", "-static", "-fuse-ld=lld"]
    tools.run(tools.get_llvm_tool("clang"), *options, *sources, "-lm", "-o", "host", cwd=output_directory)
    symbol_listing = tools.run(tools.get_llvm_tool("llvm-nm"), output_directory / "host").stdout
    (output_directory / "symbols").write_text(symbol_listing)


def compute_cache_key(arch, source_directory=SOURCE_DIRECTORY):
    """Return the name of the host's cache entry, which depends on the name and contents of every source file.

    The source files include this module, so a change to the compiler options also changes the key.
    """
    sources = [(path.name, path.read_bytes()) for path in sorted(source_directory.iterdir()) if path.is_file()]
    return f"loader-host-{arch}-{hashlib.sha256(repr(sources).encode()).hexdigest()[:12]}"


@cache
def build_host(arch):
    """Return the path of the host for `arch`, and a dictionary of the addresses of its libSystem symbols."""
    cache_directory = get_cached_directory(compute_cache_key(arch), partial(_compile_host, arch))
    symbols = re.findall(r"^(\w+) [A-Z] darwin(\w+)$", (cache_directory / "symbols").read_text(), re.M)
    return cache_directory / "host", {name: int(address, 16) for address, name in symbols}
