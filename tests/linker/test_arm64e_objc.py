"""Tests the signing of Objective-C metadata on arm64e."""

import pytest

from testkit.objc_metadata import ObjcMetadata
from tests.linker.arm64e_support import assemble_data, create_project, read_section_pointers

DYLIB_OPTIONS = "-dylib", "-undefined", "dynamic_lookup", "-fixup_chains"
METHOD_LIST_SIGNING, IMPLEMENTATION_SIGNING = f"da,{0xC310},addr", "ia,0,addr"
SIGNED_CLASS_RO = 0x10
CATEGORY_TEMPLATE = """
    @interface Root @end
    @implementation Root ({0}) - (int)of{0} {{ return 1; }} @end
"""


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


def list_signings(image):
    return [signing for _, signing in read_section_pointers(image, "__objc_const") if signing]


def test_pointer_to_a_relative_method_list_is_signed_even_if_the_object_does_not_sign_it(project):
    source = """
        __attribute__((objc_root_class)) @interface Own @end
        @implementation Own + (int)one { return 1; } - (int)two { return 2; } @end
    """
    assembly = project.compile("class.m", source + CATEGORY_TEMPLATE.format("A"), "-w", "-S").read_text()
    assert assembly.count(f"@AUTH({METHOD_LIST_SIGNING})") == 3
    unsigned_object = project.compile("unsigned.s", assembly.replace(f"@AUTH({METHOD_LIST_SIGNING})", ""))
    for linker in ("ld64", "probelink"):
        image = project.link(*DYLIB_OPTIONS, unsigned_object, linker=linker)
        assert list_signings(image) == [METHOD_LIST_SIGNING] * 3


def test_merged_category_keeps_the_signing_of_its_sources(project):
    objects = [project.compile(f"{name}.m", CATEGORY_TEMPLATE.format(name), "-w") for name in "AB"]
    arguments = *DYLIB_OPTIONS, *objects, "-objc_category_merging"
    image = project.link(*arguments, "-no_objc_relative_method_lists")
    assert list_signings(image) == [IMPLEMENTATION_SIGNING, IMPLEMENTATION_SIGNING, METHOD_LIST_SIGNING]
    assert list_signings(project.link(*arguments)) == [METHOD_LIST_SIGNING]


def test_cfstrings_are_merged_only_if_their_signing_is_equal(project):
    records = [
        f".quad ___CFConstantStringClassReference{suffix}, 0x7C8, l_text, 4"
        for suffix in ("@AUTH(da,27361,addr)", "", "@AUTH(da,27361,addr)", "@AUTH(da,27361)")
    ]
    source = assemble_data(
        project, "strings", ".section __DATA,__cfstring", *records, '.cstring\nl_text: .asciz "text"'
    )
    pointers = read_section_pointers(project.link(*DYLIB_OPTIONS, source), "__cfstring")
    assert [signing for _, signing in pointers[::2]] == ["da,27361,addr", None, "da,27361"]


def test_class_ro_signing_is_declared_only_if_all_objects_have_it(project):
    signed, unsigned = (
        assemble_data(project, name, f".section __DATA,__objc_imageinfo,regular,no_dead_strip\n.long 0, {flags}")
        for name, flags in (("signed", 0x40 | SIGNED_CLASS_RO), ("unsigned", 0x40))
    )
    for objects, expected_flag in ([signed], SIGNED_CLASS_RO), ([signed, unsigned], 0):
        for linker in ("ld64", "probelink"):
            result = project.link("-dylib", *objects, linker=linker)
            assert ObjcMetadata(result).read_image_info_flags() & SIGNED_CLASS_RO == expected_flag
            assert ("built with class_ro_t pointer signing" in result.stderr) == (not expected_flag)
    message = project.get_link_error("-dylib", unsigned, signed, "-objc_class_ro_signing_mismatch", "error")
    assert "error: signed.o was built with class_ro_t pointer signing, but unsigned.o was not" in message


@pytest.mark.parametrize("option", ["-objc_stubs_fast", "-objc_stubs_small"])
def test_selector_stub_authenticates_objc_msgsend(project, option):
    runtime_source = "int puts(const char *); int objc_msgSend(void *receiver, const char *name) { return puts(name); }"
    runtime = project.link(
        "-dylib", project.compile("runtime.c", runtime_source), output_path=project.directory / "objc.dylib"
    )
    main_source = 'int send(void *) asm("_objc_msgSend$count"); int main() { return send(0) < 0; }'
    image = project.link(project.compile("main.c", main_source), runtime, option)
    assert read_section_pointers(image, "__auth_got") == [(("_objc_msgSend", 0), "ia,0,addr")]
    assert project.run(image).stdout == "count\n"
