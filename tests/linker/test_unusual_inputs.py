"""Tests unusual inputs, option values and combinations of options."""

import struct
import tarfile

import pytest

from testkit import tools
from tests.linker.llvm_tools import read_exports, read_symbol_addresses, run_llvm_tool, run_objdump

MAIN = "int main(void) { return 0; }"
LC_SYMTAB, SIZEOFCMDS_OFFSET, STRSIZE_OFFSET = 2, 20, 20
IMAGE_INFO = ".section __DATA,__objc_imageinfo,regular,no_dead_strip\n.long {}"


def test_invalid_option_values_are_refused(project):
    main, symbol_list = project.compile("main.c", MAIN), project.write_file("locals", "_helper")
    both_lists = "-non_global_symbols_strip_list", symbol_list, "-non_global_symbols_no_strip_list", symbol_list
    for arguments, message in [
        (["-dyld_env", "DYLD_LIBRARY_PATH"], "'DYLD_LIBRARY_PATH' does not have the form NAME=value"),
        (["-dylib", "-compatibility_version", "1.0.0.7"], "version 1.0.0.7 has more than 3 components"),
        (["-platform_version", "macos", "13", "14.0.0.1.2"], "version 14.0.0.1.2 has more than 4 components"),
        (["--read-workers=many"], "'many' is not a decimal integer"),
        (both_lists, "-non_global_symbols_strip_list cannot be used with"),
    ]:
        assert message in project.get_link_error(main, *arguments)
    assert "sdk 14.2" in run_objdump(project.link(main, "-platform_version", "macos", "13", "14.2.0.1"), "-p")


def test_absolute_symbol_is_never_weak(project):
    source = ".globl _limit\n.weak_definition _limit\n_limit = {}"
    first, second = (project.compile(f"limit{value}.s", source.format(value)) for value in (1, 2))
    for linker in ("ld64", "probelink"):
        image = project.link("-dylib", first, linker=linker)
        headers = run_objdump(image, "--private-header", "--exports-trie")
        assert "_limit [absolute]" in headers and "WEAK" not in headers
        assert "duplicate symbol" in project.link("-dylib", first, second, linker=linker, check=False).stderr


def test_last_symbol_name_may_end_after_the_string_table(project):
    path = project.compile("name.s", ".data\n.globl _value\n_value: .quad 1")
    contents = bytearray(path.read_bytes())
    size_offset = contents.index(struct.pack("<2I", LC_SYMTAB, 24)) + STRSIZE_OFFSET
    (table_offset,) = struct.unpack_from("<I", contents, size_offset - 4)
    table_size = len(contents[table_offset:].rstrip(b"\0")) - 1
    struct.pack_into("<I", contents, size_offset, table_size)
    path.write_bytes(contents)
    for linker in ("ld64", "probelink"):
        assert "_value" in read_exports(project.link("-dylib", path, linker=linker))
    struct.pack_into("<I", contents, size_offset, 1)
    path.write_bytes(contents)
    assert "extends past strsize 1" in project.get_link_error("-dylib", path)


def test_dylib_may_have_a_sizeofcmds_beyond_the_file(project):
    library = project.link("-dylib", project.compile("lib.c", "int value;"), output_path="lib.dylib").output_path
    contents = bytearray(library.read_bytes())
    struct.pack_into("<I", contents, SIZEOFCMDS_OFFSET, len(contents))
    library.write_bytes(contents)
    main = project.compile("main.c", "extern int value; int main(void) { return value; }")
    assert "_value (from lib)" in run_llvm_tool("llvm-nm", "-m", project.link(main, library)).stdout
    assert tools.run_probelink("check", library, check=False).returncode == 1


@pytest.mark.parametrize(("words", "cause"), [("0", "it has 4 bytes"), ("2, 0x740", "it has version 2")])
def test_unreadable_image_info_is_ignored_with_a_warning(project, words, cause):
    objects = project.compile("a.s", IMAGE_INFO.format("0, 0x640")), project.compile("b.s", IMAGE_INFO.format(words))
    for linker in ("ld64", "probelink"):
        image = project.link("-dylib", *objects, linker=linker)
        assert "00000000 00000640" in run_objdump(image, "--section=__objc_imageinfo")
    assert f"b.o: ignoring __objc_imageinfo: {cause}" in image.stderr


def test_order_file_line_with_an_invalid_string_hash_matches_nothing(project):
    functions = project.compile("f.c", "void first(void) {}\nvoid second(void) {}")
    order_file = project.write_file("order", "CSTR;text\n_second")
    image = project.link("-dylib", functions, "-order_file", order_file, "-order_file_statistics")
    addresses = read_symbol_addresses(image)
    assert addresses["_second"] < addresses["_first"] and "CSTR;text" in image.stderr


def test_lld_reproduce_names_the_reproducer(project):
    project.link(project.compile("main.c", MAIN), env={"LLD_REPRODUCE": "bug.tar"})
    with tarfile.open(project.directory / "bug.tar") as archive:
        assert "bug/response.txt" in archive.getnames()


def test_cache_pruning_warning_is_not_fatal(project):
    objects = project.compile("main.c", MAIN, "-flto=thin"), project.compile("b.c", "int b = 1;", "-flto=thin")
    policy = "--thinlto-cache-policy=prune_interval=0s:cache_size_files=1"
    result = project.link(*objects, "-cache_path_lto", "cache", policy, "-fatal_warnings")
    assert "warning: ThinLTO cache pruning" in result.stderr


def test_no_pgo_warn_mismatch_suppresses_the_warning(project):
    context_sensitive_hash = 1 << 60 | 1234
    profile = project.write_file("cs.proftext", f":csir\nmain\n{context_sensitive_hash}\n1\n5")
    run_llvm_tool("llvm-profdata", "merge", profile, "-o", project.directory / "cs.profdata")
    arguments = project.compile("main.c", MAIN, "-flto", "-O1"), "--cs-profile-path=cs.profdata"
    assert "hash mismatch" in project.link(*arguments).stderr
    assert project.link(*arguments, "--no-pgo-warn-mismatch").stderr == ""


def test_load_reports_reach_a_buffered_pipe(project):
    main = project.compile("main.c", "int first(void), second(void); int main(void) { return first() + second(); }")
    first, second = (project.compile(f"{name}.c", f"int {name}(void) {{ return 0; }}") for name in ("first", "second"))
    inputs = main, project.create_archive("libfirst.a", first), "--start-lib", second, "--end-lib"
    load_reasons = project.link(*inputs, "-why_load", env={"PYTHONUNBUFFERED": ""}).stdout
    assert "_first forced load of" in load_reasons and "_second forced load of" in load_reasons
    assert "libSystem.tbd, found" in project.link(*inputs, "--print-dylib-search", env={"PYTHONUNBUFFERED": ""}).stdout


def test_swift_archive_on_the_command_line_is_not_force_loaded(project):
    project.create_archive("libswiftExtra.a", project.compile("extra.c", "int extra = 1;"))
    client = project.compile("client.s", '.linker_option "-lswiftExtra"\n.data\n.globl _client\n_client: .byte 1')
    for linker in ("lld", "probelink"):
        arguments = "-dylib", "-force_load_swift_libs", "-L.", client
        assert "_extra" in read_exports(project.link(*arguments, linker=linker))
        assert "_extra" not in read_exports(project.link(*arguments, "-lswiftExtra", linker=linker))


def test_native_common_symbol_keeps_its_alignment_beside_bitcode(project):
    bitcode = project.compile("buffer.c", "char buffer[8];", "-flto", "-fcommon")
    native = project.compile("aligned.s", ".comm _buffer, 8, 6")
    for objects in ((bitcode, native), (native, bitcode)):
        headers = run_objdump(project.link("-dylib", *objects), "--private-headers")
        assert "align 2^6" in headers.partition("sectname __common")[2]


def test_header_padding_keeps_code_without_an_alignment_directive_aligned(project):
    source = '.globl _main\n_main: mov w0, #0\nret\n.cstring\n.asciz "odd size"'
    image = project.link(project.compile("main.s", source), "-fatal_warnings")
    assert read_symbol_addresses(image)["_main"] % 4 == 0
    assert project.run(image).returncode == 0


def test_dead_strip_allows_unreferenced_duplicate_absolute_symbols(project):
    objects = [project.compile(f"limit{value}.s", f".globl _limit\n_limit = {value}") for value in (1, 2)]
    main, client = project.compile("main.c", MAIN), "extern char limit; __attribute__((used)) char *pointer = &limit;"
    for linker in ("ld64", "probelink"):
        assert project.link(main, *objects, "-dead_strip", linker=linker).returncode == 0
    for arguments in ([project.compile("client.c", client)], ["-dylib"], ["-export_dynamic"]):
        assert "duplicate symbol: _limit" in project.get_link_error(main, *objects, "-dead_strip", *arguments)
