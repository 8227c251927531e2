"""Tests that dyld can call every entry of __mod_init_func and __init_offsets."""

import struct

import pytest

from testkit.image_checks import expect_violations
from testkit.structure import Image
from testkit.structure.image import S_INIT_FUNC_OFFSETS, S_MOD_INIT_FUNC_POINTERS
from tests.linker.assembly import assemble, link_with_both, read_named_symbols
from tests.linker.support import PRINTF_DECLARATION

FUNCTIONS = PRINTF_DECLARATION + "".join(f'void {name}(void) {{ printf("{name} "); }}\n' for name in ("first", "last"))
MAIN = "int main(void) { return 0; }"
parametrize_formats = pytest.mark.parametrize(
    "project", [("x86_64", "chained"), ("x86_64", "classic")], indirect=True, ids="-".join
)


def read_initializers(path):
    """Return the address of each function that dyld calls. Pointers must have classic fixups."""
    image, addresses = Image(path), []
    for section in image.sections:
        contents = image.memory[section.start : section.end]
        if section.type == S_MOD_INIT_FUNC_POINTERS:
            addresses += [address for (address,) in struct.iter_unpack("<Q", contents)]
        elif section.type == S_INIT_FUNC_OFFSETS:
            addresses += [image.base + offset for (offset,) in struct.iter_unpack("<I", contents)]
    return addresses


def assemble_slots(project, name, slots, directive=".mod_init_func"):
    return assemble(project, name, f"{directive}\n.p2align 4\n.quad {slots}")


@parametrize_formats
def test_a_section_without_a_type_takes_that_of_the_other_initializers(project):
    main = project.compile("main.c", FUNCTIONS + MAIN)
    typed = assemble_slots(project, "typed", "_first")
    untyped = assemble_slots(project, "untyped", "_last", ".section __DATA,__mod_init_func")
    merged = project.link("-r", typed, untyped, output_path="merged.o")
    assert project.run(project.link(main, typed, untyped)).stdout == "first last "
    assert project.run(project.link(main, untyped, typed, "-dead_strip")).stdout == "last first "
    assert project.run(project.link(main, merged)).stdout == "first last "
    with expect_violations("initializer-type"):
        assert all(read_initializers(image) == [] for image in link_with_both(project, main, untyped))


@parametrize_formats
def test_null_slots_are_removed(project):
    slots = assemble_slots(project, "slots", "0, _first, 0, _last, 0\nl_end:\n.mod_term_func\n.quad 0")
    image = project.link(project.compile("main.c", FUNCTIONS + MAIN), slots, assemble_slots(project, "more", "_first"))
    addresses = read_named_symbols(image)
    assert read_initializers(image) == [addresses[name] for name in ("_first", "_last", "_first")]
    assert "__mod_term_func" not in [section.name for section in Image(image).sections]


@parametrize_formats
def test_an_imported_initializer_is_called_through_a_stub(project):
    library_options = "-dylib", "-install_name", "@loader_path/libsetup.dylib"
    library = project.link(project.compile("setup.c", FUNCTIONS), *library_options, output_path="libsetup.dylib")
    result = project.link(project.compile("main.c", MAIN), assemble_slots(project, "slots", "_first, _last"), library)
    image = Image(result)
    section_names = [image.find_section_at(address - image.base).name for address in read_initializers(result)]
    assert section_names == ["__stubs", "__stubs"]
    assert project.run(result).stdout == "first last "


@pytest.mark.parametrize("project", [("x86_64",)], indirect=True)
def test_init_offsets_refuse_referenced_and_constant_slots(project):
    main = project.compile("main.c", FUNCTIONS + MAIN)
    slot = assemble(project, "slot", ".mod_init_func\n.globl _slot\n_slot: .quad _first")
    reader = project.compile("reader.c", "extern void *slot; void *read_slot(void) { return slot; }")
    error = project.get_link_error(main, slot, reader, "-fixup_chains")
    assert "reader.o: _read_slot+" in error and "the reference to _slot requires an initializer pointer" in error
    assert project.link(main, slot, reader, "-fixup_chains", linker="ld64", check=False).returncode != 0
    for options in ["-no_fixup_chains"], ["-fixup_chains", "-dead_strip"]:
        assert project.run(project.link(main, slot, reader, *options)).stdout == "first "
    private_slot = assemble(project, "private", ".mod_init_func\nL_slot: .quad _first\n.data\n_list: .quad L_slot")
    assert "private.o: _list+0x0: the reference to" in project.get_link_error(main, private_slot, "-fixup_chains")
    error = project.get_link_error(main, assemble_slots(project, "constant", "0x1234"), "-fixup_chains")
    assert "constant.o: __DATA,__mod_init_func+0x0: the initializer is neither null nor a relocated pointer" in error


def test_constructors_of_static_code_are_initializers(project):
    source = """
        .globl start
        .p2align 2
        start: ret
        _setup: ret
        .section __TEXT,__constructor
        .p2align 3
        .quad _setup
    """
    static_object = assemble(project, "static", source)
    for image in link_with_both(project, "-dylib", static_object, "-dead_strip", "-fixup_chains"):
        assert read_initializers(image) == [read_named_symbols(image)["_setup"]]


@pytest.mark.parametrize(("option", "expected"), [("-fixup_chains", "last first"), ("-no_fixup_chains", "first last")])
def test_initializers_of_archive_members_have_the_order_that_ld64_gives_them(project, option, expected):
    """The second member is loaded first, because only it refers to the other."""
    slot = ".mod_init_func\n.p2align 3\n.quad _{}"
    first = assemble(project, "first", f".globl _first\n.p2align 2\n_first: ret\n{slot.format('first')}")
    last = assemble(
        project, "last", f".globl _last\n.p2align 2\n_last: ret\n{slot.format('last')}\n.data\n.p2align 3\n.quad _first"
    )
    arguments = [project.compile("main.c", MAIN), project.create_archive("liba.a", first, last), "-u", "_last", option]
    for linker in ("probelink", "ld64"):
        image = project.link(*arguments, linker=linker, output_path=linker)
        names = {symbol.value: symbol.name[1:] for symbol in Image(image).symbols if symbol.name.startswith("_")}
        assert " ".join(names[address] for address in read_initializers(image)) == expected
