"""Creates the assembly objects and metadata symbols that several DTrace test modules use."""

from typing import NamedTuple

from probelink.dtrace import sites, symbols
from testkit.project import Project

# The symbols are quoted for the assembler.
PROBE_SYMBOL = '"___dtrace_probe$app$tick$v1"'
IS_ENABLED_SYMBOL = '"___dtrace_isenabled$app$tick$v1"'
PRIVATE_ATTRIBUTES = [(1, 1, 0)] * 5


class Target(NamedTuple):
    instruction_set: sites.InstructionSet
    arch: str
    directives: str
    call_mnemonic: str


TARGETS = {
    "x86_64": Target(sites.X86, "x86_64", "", "call"),
    "arm64": Target(sites.ARM64, "arm64", "", "bl"),
    "arm64_32": Target(sites.ARM64, "arm64_32", "", "bl"),
    "arm": Target(sites.ARM, "armv7", ".arm", "bl"),
    "thumb": Target(sites.THUMB, "armv7", ".thumb\n.thumb_func _main", "bl"),
}


def assemble_main(directory, target_name, assembly):
    """Assemble `assembly` as the body of `_main`, and return the project and the path of the object."""
    target = TARGETS[target_name]
    project = Project(directory, target.arch)
    return project, project.compile("a.s", f"{target.directives}\n.globl _main\n.p2align 2\n_main:\n{assembly}")


def assemble_site_pair(directory, target_name):
    """Like `assemble_main`, for a body that has a probe site followed by an is-enabled site."""
    mnemonic = TARGETS[target_name].call_mnemonic
    return assemble_main(directory, target_name, f"{mnemonic} {PROBE_SYMBOL}\n{mnemonic} {IS_ENABLED_SYMBOL}")


def make_stability(provider="app", attributes=PRIVATE_ATTRIBUTES, object_name="a.o"):
    return symbols.format_stability_symbol(provider, attributes), object_name


def make_typedefs(*typedef_names, provider="app", object_name="a.o"):
    return symbols.format_typedefs_symbol(provider, typedef_names), object_name
