"""The decoders of fixups and unwind entries agree with the symbol table and with llvm-objdump."""

import re

import pytest

from probelink.formats.macho.fixup_decoder import BIND, LAZY_BIND, REBASE
from probelink.formats.macho.fixups import read_fixups
from probelink.formats.macho.image import Image, decode_c_string
from probelink.formats.macho.unwind_info import UnwindInfoDecoder
from testkit.dtrace_inputs import fetch_xcode_node
from tests.check.samples import SAMPLES
from tests.linker.llvm_tools import run_objdump


def get_base_address(image):
    return next(segment.address for segment in image.segments if segment.name == "__TEXT")


@pytest.mark.parametrize("sample_name", [name for name in SAMPLES if name != "relocations"])
def test_pointers_are_decoded_in_every_format(get_sample, sample_name):
    image = Image(memoryview(get_sample(sample_name)))
    offsets = {symbol.name: symbol.value - get_base_address(image) for symbol in image.read_symbols()}
    fixups = read_fixups(image, get_base_address(image))
    values = dict(zip(zip(fixups.offsets, fixups.kinds, strict=True), fixups.values, strict=True))
    assert values[offsets["_pointers"], REBASE] == offsets["_counter"]
    assert values[offsets["_pointers"] + image.word_size, REBASE] == offsets["_counter"] + 4
    row = values[offsets["_function_pointer"], BIND]
    assert decode_c_string(image.data[fixups.import_name_offsets[row] :]) == "_puts"
    assert (fixups.import_ordinals[row], fixups.is_weak_import[row]) == (2 if sample_name == "dylib" else 1, False)


def test_large_tables_agree_with_llvm_objdump():
    path = fetch_xcode_node("arm64")
    image = Image(memoryview(path.read_bytes()))
    fixups = read_fixups(image, get_base_address(image))
    for kind, option in {REBASE: "--rebase", BIND: "--bind", LAZY_BIND: "--lazy-bind"}.items():
        addresses = re.findall(r"(?m)^__\S+ +\S+ +0x(\w+)", run_objdump(path, option))
        offsets = [offset for offset, row_kind in zip(fixups.offsets, fixups.kinds, strict=True) if row_kind == kind]
        assert offsets and offsets == [int(address, 16) - get_base_address(image) for address in addresses]
    section = next(section for section in image.sections if section.name == "__unwind_info")
    functions, encodings, _ = UnwindInfoDecoder(image.get_section_data(section)).read_entries()
    entries = re.findall(r"function offset=(\w+), encoding\S*=(\w+)", run_objdump(path, "--unwind-info"))
    expected_entries = [(int(offset, 16), int(encoding, 16)) for offset, encoding in entries if int(encoding, 16)]
    assert len(expected_entries) > 1000
    assert [entry for entry in zip(functions, encodings, strict=True) if entry[1]] == expected_entries
