"""The structural diff reports each kind of fault that is injected into a reference linker's output."""

import re
import struct
from functools import cache

import pytest

from testkit.structure import diff, dyld
from testkit.structure.image import (
    LC_DATA_IN_CODE,
    LC_DYLD_INFO_ONLY,
    LC_FUNCTION_STARTS,
    LC_SYMTAB,
    N_PEXT,
    N_SECT,
    N_STAB,
    Image,
)
from testkit.structure.properties import N_FUN
from testkit.tools import get_llvm_tool, run

MH_WEAK_DEFINES, HEADER_FLAGS_OFFSET = 0x8000, 24
NLIST_SIZE, N_TYPE_OFFSET, N_VALUE_OFFSET = 16, 4, 8
UNWIND_HEADER_SIZE, UNWIND_PERSONALITY_FIELD, UNWIND_INDEX_FIELD = 28, 12, 20
ARM_BL, ARM_BLX = 0xEB000000, 0xFA000000


class ImageEditor:
    """A mutable copy of the image at `path`. Its file layout equals its memory layout, so addresses are offsets."""

    def __init__(self, path):
        self.path = path
        self.image = Image(path)
        self.contents = bytearray(path.read_bytes())

    def find_symbols(self, name):
        symbols = (symbol for symbol in self.image.symbols if symbol.name == name and not symbol.type & N_STAB)
        return [symbol.value - self.image.base for symbol in symbols]

    def find_symbol(self, name):
        return self.find_symbols(name)[0]

    def find_instruction(self, function_name, pattern):
        """Return the address of the first instruction of `function_name` whose disassembly matches `pattern`."""
        options = ["--macho", "-d", "--no-show-raw-insn", "--dis-symname", function_name]
        listing = run(get_llvm_tool("llvm-objdump"), *options, self.path).stdout
        return int(re.search(rf"(?m)^\s*(\w+):\s+(?:\w\w[ \t])*\s*(?:{pattern})", listing)[1], 16) - self.image.base

    def find_nlist(self, name, symbol_type):
        index = [(symbol.name, symbol.type) for symbol in self.image.symbols].index((name, symbol_type))
        return self.get_linkedit_offset(LC_SYMTAB) + NLIST_SIZE * index

    def find_unwind_encoding(self, mode_pattern):
        """Return the offset of the first compact unwind encoding whose top byte, in hex, matches `mode_pattern`."""
        listing = run(get_llvm_tool("llvm-objdump"), "--macho", "--unwind-info", self.path).stdout
        encoding = int(re.search(rf"encoding\[\d+\]=(0x{mode_pattern}\w+)", listing)[1], 16)
        search_start = self.get_section_offset("__unwind_info") + UNWIND_HEADER_SIZE
        return self.contents.index(struct.pack("<I", encoding), search_start)

    def get_section_offset(self, name):
        return self.image.find_section_by_name(name).start

    def get_linkedit_offset(self, command_type):
        return self.image.read_command(command_type, "<I")[0]

    def get_dyld_info_offset(self, table_index):
        return self.image.read_command(LC_DYLD_INFO_ONLY, "<10I")[2 * table_index]

    def read_uint32(self, offset):
        return struct.unpack_from("<I", self.contents, offset)[0]

    def add_to_uint32(self, offset, delta):
        struct.pack_into("<I", self.contents, offset, self.read_uint32(offset) + delta & 0xFFFFFFFF)

    def overwrite_bytes(self, old_bytes, new_bytes, search_start=0):
        """Write `new_bytes` at the first occurrence of `old_bytes` at or after `search_start`."""
        offset = self.contents.index(old_bytes, search_start)
        self.contents[offset : offset + len(new_bytes)] = new_bytes

    def redirect_call(self, function_name, displacement):
        """Add `displacement` bytes to the destination of the first call in `function_name`."""
        address = self.find_instruction(function_name, r"blx?\s|call")
        if self.image.arch == "x86_64":
            self.add_to_uint32(address + 1, displacement)
        elif self.image.arch == "arm":
            self.add_to_uint32(address, displacement // 2 << 16)
        else:
            self.add_to_uint32(address, displacement // 4)


ARCHITECTURES_64_BIT = ("arm64", "x86_64")
ALL_ARCHITECTURES = (*ARCHITECTURES_64_BIT, "armv7", "arm64_32")
FAULT_CASES = []


def register_fault(expected_pattern, architectures=ARCHITECTURES_64_BIT):
    """Return a decorator that registers an injector, whose fault must produce a report matching `expected_pattern`."""

    def register_injector(inject_fault):
        for arch in architectures:
            FAULT_CASES.append(pytest.param(arch, inject_fault, expected_pattern, id=f"{arch}-{inject_fault.__name__}"))
        return inject_fault

    return register_injector


# These injectors corrupt code.


@register_fault(r"code: _call_identical.*_identical_b.*reference to _identical_a", ALL_ARCHITECTURES)
def redirect_call_to_identical_function(editor):
    editor.redirect_call("_call_identical", editor.find_symbol("_identical_b") - editor.find_symbol("_identical_a"))


@register_fault(r"code: _call_identical.*reference to _identical_a", ALL_ARCHITECTURES)
def redirect_call_into_function_body(editor):
    editor.redirect_call("_call_identical", 4)


@register_fault(r"code: _(call_helper|choose|other).*refers to _helper")
def redirect_call_to_local_with_same_name(editor):
    correct_address, wrong_address = sorted(editor.find_symbols("_helper"))
    editor.redirect_call("_call_helper", wrong_address - correct_address)


@register_fault(r"code: _get_address.*to _table\+0x(24|1) .*reference to _table(\+0x20)? ", ALL_ARCHITECTURES)
def change_address_operand(editor):
    match editor.image.arch:
        case "x86_64":
            editor.add_to_uint32(editor.find_instruction("_get_address", "lea") + 3, 4)
        case "arm":
            editor.add_to_uint32(editor.find_instruction("_get_address", "movw"), 1 << 16)
        case _:
            editor.add_to_uint32(editor.find_instruction("_get_address", "add"), 4 << 10)


@register_fault(r"code: _get_address", ["arm64"])
def change_adrp_operand(editor):
    editor.add_to_uint32(editor.find_instruction("_get_address", "adrp"), 1 << 29)


@register_fault(r"code: _other", ["armv7"])
def change_call_instruction_set(editor):
    editor.add_to_uint32(editor.find_instruction("_other", r"bl\s"), ARM_BLX - ARM_BL)


@register_fault(r"code: _identical_a.*bytes", ALL_ARCHITECTURES)
def corrupt_instruction(editor):
    editor.add_to_uint32(editor.find_symbol("_identical_a"), 1)


@register_fault(r"code: _other.*reference to _puts")
def shift_stub_pointers(editor):
    stubs = editor.image.find_section_by_name("__stubs")
    field_offset, delta = (2, 8) if editor.image.arch == "x86_64" else (4, 1 << 10)
    for address in range(stubs.start, stubs.end, stubs.stub_size):
        editor.add_to_uint32(address + field_offset, delta)


# These injectors corrupt data.


@register_fault(r"data: _table\+0x4.*bytes", ALL_ARCHITECTURES)
def corrupt_data(editor):
    editor.add_to_uint32(editor.find_symbol("_table") + 4, 1)


@register_fault(r"data: _table_pointer .*_table\+0x18.*reference to _table\+0x14", ALL_ARCHITECTURES)
def change_pointer_addend(editor):
    editor.add_to_uint32(editor.find_symbol("_table_pointer"), 4)


@register_fault(r"data: _zeros_pointer .*_zeros\+0x18", ALL_ARCHITECTURES)
def change_zerofill_pointer_addend(editor):
    editor.add_to_uint32(editor.find_symbol("_zeros_pointer"), 4)


@register_fault(r"data: _greeting .*'ello', reference to 'hello'", ALL_ARCHITECTURES)
def change_string_pointer(editor):
    editor.add_to_uint32(editor.find_symbol("_greeting"), 1)


@register_fault(r"data: .*reached from _scale")
def corrupt_literal(editor):
    editor.overwrite_bytes(struct.pack("<d", 1.2345)[:4], b"\1")


@register_fault(r"data: _depth\+0x10.*_width")
def change_thread_local_offset(editor):
    editor.add_to_uint32(editor.find_symbol("_depth") + 16, 4)


@register_fault(r"initializers: initializer 0 is _initialize_second")
def swap_initializers(editor):
    contents, offset = editor.contents, editor.get_section_offset("__mod_init_func")
    contents[offset : offset + 16] = contents[offset + 8 : offset + 16] + contents[offset : offset + 8]


# These injectors corrupt fixups and exports.


@register_fault(r"imports: the stub helper of|malformed: .*opcode")
def change_lazy_bind_offset(editor):
    field_offset = 17 if editor.image.arch == "x86_64" else 32
    editor.add_to_uint32(editor.get_section_offset("__stub_helper") + field_offset, 1)


@register_fault(r"data: _imported .*_optind\+0x8.*reference to _optind\+0x4")
def change_bind_addend(editor):
    editor.overwrite_bytes(b"\x60\x04", b"\x60\x08", editor.get_dyld_info_offset(dyld.BIND))


@register_fault(r"data: _(table|zeros)_pointer")
def remove_rebases(editor):
    editor.contents[editor.get_dyld_info_offset(dyld.REBASE)] = 0


@register_fault(r"imports: only the reference has _missing \(weak")
def clear_weak_import_flag(editor):
    editor.overwrite_bytes(b"\x41_missing", b"\x40")


@register_fault(r"exports: only the ref.* _scale")
def rename_export(editor):
    editor.overwrite_bytes(b"cale\0", b"k", editor.get_dyld_info_offset(dyld.EXPORTS))


@register_fault(r"exports: _scale is")
def change_export_address(editor):
    address = editor.find_symbol("_scale")
    terminal = bytes([3, 0, address & 0x7F | 0x80, address >> 7])  # size, flags, and the address as a 2-byte ULEB128
    terminal_offset = editor.contents.index(terminal, editor.get_dyld_info_offset(dyld.EXPORTS))
    editor.contents[terminal_offset + 2] ^= 4


# These injectors corrupt unwind information.


@register_fault(r"unwind: _\w+ .*reference has 0x0")
def change_compact_unwind_encoding(editor):
    editor.add_to_uint32(editor.find_unwind_encoding("0[12]"), 0x10000)


@register_fault(r"unwind: _catch_int .*reference has .*___gxx_personality_v0")
def change_personality(editor):
    section_offset = editor.get_section_offset("__unwind_info")
    editor.add_to_uint32(section_offset + editor.read_uint32(section_offset + UNWIND_PERSONALITY_FIELD), 8)


@register_fault(r"reached from _catch_(int|long)")
def swap_lsdas(editor):
    section_offset = editor.get_section_offset("__unwind_info")
    index_offset = section_offset + editor.read_uint32(section_offset + UNWIND_INDEX_FIELD)
    first_lsda_field = section_offset + editor.read_uint32(index_offset + 8) + 4
    second_lsda_field = first_lsda_field + 8
    delta = editor.read_uint32(second_lsda_field) - editor.read_uint32(first_lsda_field)
    editor.add_to_uint32(first_lsda_field, delta)
    editor.add_to_uint32(second_lsda_field, -delta)


@register_fault(r"data: .*__gcc_except_tab")
def change_caught_type(editor):
    editor.add_to_uint32(editor.image.find_section_by_name("__gcc_except_tab").end - 4, -8)


@register_fault(r"unwind: _dwarf_. .*is not the start of an FDE")
def change_fde_offset(editor):
    editor.add_to_uint32(editor.find_unwind_encoding("04" if editor.image.arch == "x86_64" else "03"), 4)


@register_fault(r"unwind: _dwarf_a")
def change_fde_instructions(editor):
    editor.overwrite_bytes(b"\x2e\x10", b"\x2e\x20", editor.get_section_offset("__eh_frame"))


# These injectors corrupt the header and the remaining __LINKEDIT tables.


@register_fault(r"function-starts: only the reference")
def shift_function_starts(editor):
    editor.add_to_uint32(editor.get_linkedit_offset(LC_FUNCTION_STARTS), 4)


@register_fault(r"data-in-code: only the reference")
def shift_data_in_code_entry(editor):
    editor.add_to_uint32(editor.get_linkedit_offset(LC_DATA_IN_CODE), 4)


@register_fault(r"header: only the reference has flag WEAK_DEFINES")
def clear_header_flag(editor):
    editor.add_to_uint32(HEADER_FLAGS_OFFSET, -MH_WEAK_DEFINES)


@register_fault(r"dylibs: only the actual image .*libSystem.C")
def rename_dylib(editor):
    editor.overwrite_bytes(b"libSystem.B", b"libSystem.C")


@register_fault(r"symbols: only the actual image has _initialize_first: private")
def change_symbol_scope(editor):
    editor.add_to_uint32(editor.find_nlist("_initialize_first", N_SECT) + N_TYPE_OFFSET, N_PEXT)


@register_fault(r"stabs: only the actual image has _scale at the wrong address")
def change_stab_address(editor):
    editor.add_to_uint32(editor.find_nlist("_scale", N_FUN) + N_VALUE_OFFSET, 4)


@register_fault(r"signature: page 1 has the wrong hash", ["arm64"])
def modify_signed_page(editor):
    editor.add_to_uint32(0x1800, 1)


@register_fault(r"malformed")
def truncate_file(editor):
    del editor.contents[len(editor.contents) // 2 :]


@pytest.fixture(scope="module")
def get_images(get_sample):
    """A function that returns the sample's image for an architecture, and an equivalent image with another layout."""

    @cache
    def link_images(arch):
        linker, fixup_options = ("lld", ["-no_fixup_chains"]) if arch in ARCHITECTURES_64_BIT else ("ld64", [])
        sample = get_sample(arch)
        original_image = sample.link("original", *fixup_options, linker=linker)
        return original_image, sample.link(
            "reordered", "-order_file", "order.txt", "-headerpad", "0x1230", linker=linker
        )

    return link_images


@pytest.mark.parametrize(("arch", "inject_fault", "expected_pattern"), FAULT_CASES)
def test_injected_fault_is_reported(get_images, tmp_path, arch, inject_fault, expected_pattern):
    original_image, reordered_image = get_images(arch)
    editor = ImageEditor(original_image)
    inject_fault(editor)
    corrupted_path = tmp_path / "corrupted"
    corrupted_path.write_bytes(editor.contents)
    for reference in (original_image, reordered_image):
        report = "\n".join(diff(corrupted_path, reference))
        assert re.search(expected_pattern, report), report
