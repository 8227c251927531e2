"""Writes stubs and clients for the tests of dylibs, and reads what an image binds to."""

from collections import namedtuple
from pathlib import Path

from testkit.structure import dyld
from testkit.structure.image import Image

TARGETS = "targets: [ arm64-macos, x86_64-macos, arm64-maccatalyst ]"

# `dylibs` maps each install name's base name to its load kind, in ordinal order, and `versions` maps it to its major
# current and compatibility versions. `imports` maps each bound symbol to a base name, prefixed with "weak " if it is
# a weak import.
Bindings = namedtuple("Bindings", "dylibs versions imports")


def write_stub(project, name, symbols, install_name=None, *, reexports=(), clients=(), umbrella=None, lines=()):
    """Write lib`name`.tbd, or the file `name` if it has an extension, and return its path."""
    text = ["--- !tapi-tbd", "tbd-version: 4", TARGETS, f"install-name: '{install_name or f'/opt/lib{name}.dylib'}'"]
    text += lines
    for key, value_key, value in (
        ("parent-umbrella", "umbrella", umbrella),
        ("allowable-clients", "clients", list(clients)),
        ("reexported-libraries", "libraries", list(reexports)),
        ("exports", "symbols", list(symbols)),
    ):
        if value:
            text += [f"{key}:", f"  - {TARGETS}", f"    {value_key}: {value}"]
    return project.write_file(name if "." in name else f"lib{name}.tbd", "\n".join([*text, "..."]))


def write_public_stub(project, name, symbols, **attributes):
    return write_stub(project, name, symbols, f"/usr/lib/lib{name}.dylib", **attributes)


def compile_client(project, *symbols, name="client", weak=(), auto_link=()):
    """Return an object whose symbol `_name` has a pointer to each of `symbols` and of the weak imports `weak`."""
    lines = [f'.linker_option "-l{library}"' for library in auto_link]
    lines += [f'.weak_reference "{symbol}"' for symbol in weak]
    lines += [".subsections_via_symbols", ".data", ".p2align 3", f".globl _{name}", f"_{name}:"]
    return project.compile(f"{name}.s", "\n".join(lines + [f'.quad "{symbol}"' for symbol in (*symbols, *weak)]))


def read_bindings(path):
    """Return the Bindings of the image at `path`, without libSystem."""
    image = Image(path)
    dylibs = {Path(name).stem: fields for name, *fields in image.dylibs if "libSystem" not in name}
    imports = [value for value in dyld.read_fixups(image).values() if isinstance(value, dyld.Import)]
    return Bindings(
        {name: kind for name, (kind, _, _) in dylibs.items()},
        {name: (current >> 16, compatibility >> 16) for name, (_, current, compatibility) in dylibs.items()},
        {
            entry.name: "weak " * entry.is_weak + Path(entry.library).stem
            for entry in imports
            if "libSystem" not in entry.library
        },
    )


def link_like_ld64(project, *arguments, filetype="-dylib"):
    """Link with both linkers, assert that their Bindings and load order are equal, and return the Bindings."""
    arguments = [filetype, "-L.", *arguments]
    expected = read_bindings(project.link(*arguments, linker="ld64"))
    actual = read_bindings(project.link(*arguments))
    assert (actual, list(actual.dylibs)) == (expected, list(expected.dylibs))
    return actual
