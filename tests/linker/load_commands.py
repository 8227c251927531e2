"""Parses llvm-objdump's listing of an image's Mach-O header and load commands."""

import re

from tests.linker.llvm_tools import run_objdump


def read_records(image):
    """Return a dictionary of fields for each load command and section header. The key "text" holds its listing."""
    listing = run_objdump(image, "--private-headers")
    records = []
    for block in re.split(r"^(?:Load command \d+|Section)\n", listing, flags=re.MULTILINE)[1:]:
        fields = [re.sub(r" \(offset \d+\)", "", line).strip().partition(" ") for line in block.splitlines()]
        records.append({key: value.strip() for key, _, value in fields} | {"text": block})
    return records


def find_commands(image, command_type):
    return [record for record in read_records(image) if record.get("cmd") == command_type]


def read_segments(image):
    """Return the record of each segment, by name, in load command order."""
    return {record["segname"]: record for record in read_records(image) if "vmaddr" in record}


def read_sections(image):
    """Return the record of each section, by (segment name, section name)."""
    return {(record["segname"], record["sectname"]): record for record in read_records(image) if "sectname" in record}


def read_header(image):
    """Return the file type and the set of flags in the Mach-O header of `image`."""
    fields = run_objdump(image, "--private-header").splitlines()[-1].split()
    return fields[4], set(fields[7:])


def read_dylib_commands(image):
    """Return the command type and install name of each dylib load command in `image`."""
    records = read_records(image)
    return [(record["cmd"], record["name"]) for record in records if record.get("cmd", "").endswith("_DYLIB")]
