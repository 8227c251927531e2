"""Runs LLVM's tools, and parses their listings of an image's symbols and dylibs."""

from pathlib import Path

from testkit import tools


def run_llvm_tool(tool_name, *arguments, **options):
    return tools.run(tools.get_llvm_tool(tool_name), *arguments, **options)


def run_objdump(image, *options):
    """Return the output of `llvm-objdump --macho` with `options` for `image`."""
    return run_llvm_tool("llvm-objdump", "--macho", *options, image).stdout


def read_symbols(image):
    """Return the address and llvm-nm's type letter of each symbol in `image`, by name."""
    entries = [line.split() for line in run_llvm_tool("llvm-nm", "-P", image).stdout.splitlines()]
    return {name: (int(address, 16), type_letter) for name, type_letter, address, _ in entries}


def read_symbol_addresses(image):
    """Return the address of each defined symbol in `image`, by name."""
    entries = [line.split() for line in run_llvm_tool("llvm-nm", "--defined-only", image).stdout.splitlines()]
    return {fields[2]: int(fields[0], 16) for fields in entries if len(fields) == 3}


def read_exports(image):
    """Return the set of names in the export trie of `image`."""
    lines = run_objdump(image, "--exports-trie").splitlines()
    return {line.split()[1] for line in lines if line.startswith(("0x", "["))}


def read_imports(image):
    """Return the short name of the dylib that provides each undefined symbol of `image`, by symbol name."""
    lines = run_llvm_tool("llvm-nm", "-mu", image).stdout.splitlines()
    return {line.split("external ")[1].split()[0]: line.rpartition("(")[2][:-1].removeprefix("from ") for line in lines}


def read_dylib_names(image):
    """Return the base name of each install name in the dylib load commands of `image`."""
    return [Path(line.split()[0]).name for line in run_objdump(image, "--dylibs-used").splitlines()[1:]]
