"""Tests of the class stubs that clang 23 calls, with a runtime whose objc_msgSend prints its arguments."""

import re

import pytest

from testkit import tools
from testkit.loader.sdk import get_compiler_flags
from testkit.packages import create_conda_environment
from tests.linker.llvm_tools import read_symbols, run_objdump
from tests.linker.support import PRINTF_DECLARATION, CheckedProject

RUNTIME_SOURCE = r"""
    char _objc_empty_cache[16];
    struct objc_class { void *isa, *superclass, *cache, *vtable; long data; };
    void objc_msgSend(struct objc_class *receiver, const char *selector, int argument) {
        struct { long fields[3]; char *name; } *data = (void *)(receiver ? receiver->data << 16 >> 16 : 0); // unsigned
        printf("%s %s %d\n", data ? data->name : "nil", selector, argument);
    }
"""
INTERFACES = "".join(
    f"__attribute__((objc_root_class{attributes})) @interface {name} + (void)run:(int)x; + (void)stop:(int)x; @end\n"
    for name, attributes in {
        "Local": "",
        "Imported": "",
        "Optional": ", weak_import",
        "Member": "",
        "Nested": "",
    }.items()
)
MAIN_SOURCE = """
    @implementation Local @end
    int main(void) { [Local run:1]; [Imported run:2]; [Optional run:3]; [Member stop:4]; [Local stop:5]; }
"""
EXPECTED_LINES = ["Local run: 1", "Imported run: 2", "nil run: 3", "Member stop: 4", "Local stop: 5"]


def compile_objc(project, name, source, *flags):
    clang = create_conda_environment("clang-23") / "bin/clang-23"
    path = project.write_file(f"{name}.m", INTERFACES + source)
    target_flags = get_compiler_flags(project.arch, project.platform, project.version)
    options = ["-O1", "-w", "-fobjc-msgsend-class-selector-stubs", *flags]
    tools.run(clang, *target_flags, *options, "-c", path, "-o", path.with_suffix(".o"))
    return path.with_suffix(".o")


def link_library(project, name, *inputs):
    install_name = f"@loader_path/lib{name}.dylib"
    return project.link("-dylib", "-install_name", install_name, *inputs, output_path=f"lib{name}.dylib")


def build_libraries(project):
    """Return the runtime, a dylib and an archive. The dylib has the class Optional only at link time."""
    runtime = link_library(project, "objc", project.compile("runtime.c", PRINTF_DECLARATION + RUNTIME_SOURCE))
    imported, optional, member = (
        compile_objc(project, name, f"@implementation {name} @end") for name in ("Imported", "Optional", "Member")
    )
    link_library(project, "classes", imported, optional, runtime).output_path.rename(project.directory / "sdk.dylib")
    link_library(project, "classes", imported, runtime)
    return [runtime, "sdk.dylib", project.create_archive("libmember.a", member)]


@pytest.mark.parametrize("arch", ["arm64", "arm64e", "x86_64"])
def test_class_stubs_pass_local_imported_weak_and_archived_classes(tmp_path, arch):
    project = CheckedProject(tmp_path, arch, version="15.0")
    libraries, main = build_libraries(project), compile_objc(project, "main", MAIN_SOURCE)
    assert sum(name.startswith("_objc_msgSendClass$") for name in read_symbols(main)) == len(EXPECTED_LINES)
    merged = project.link("-r", main, output_path="merged.o")
    assert read_symbols(merged)["_objc_msgSendClass$run:$_OBJC_CLASS_$_Local"][1] == "U"
    delayed_libraries = [libraries[0], "-delay_library", *libraries[1:]]
    for arguments in (
        [main, *libraries],
        [merged, *libraries, "-objc_stubs_small", "-dead_strip", "--icf=all"],
        [main, *delayed_libraries],
    ):
        assert project.run(project.link(*arguments)).stdout.splitlines() == EXPECTED_LINES, arguments


def test_local_class_needs_no_got_slot_and_stubs_have_the_size_of_their_style(project):
    runtime = link_library(project, "objc", project.compile("runtime.c", PRINTF_DECLARATION + RUNTIME_SOURCE))
    main = compile_objc(
        project, "main", "@implementation Local @end\nint main(void) { [Local run:1]; [Local stop:2]; }"
    )
    for style, expected_size in ("fast", 32), ("small", 20):
        image = project.link(main, runtime, f"-objc_stubs_{style}")
        assert int(re.search(r"__objc_stubs +(\w+)", run_objdump(image, "-h"))[1], 16) == 2 * expected_size
        assert "Local" not in run_objdump(image, "--indirect-symbols")


def test_stub_name_alone_fetches_its_class_and_only_a_live_stub_needs_one(project):
    def define_caller(function, class_name):
        stub_name = f"_objc_msgSendClass$run:$_OBJC_CLASS_$_{class_name}"
        declaration = f'void stub_{function}(long, long, int) __asm("{stub_name}");'
        return f"{declaration} void {function}(void) {{ stub_{function}(0, 0, 7); }}\n"

    runtime = link_library(project, "objc", project.compile("runtime.c", PRINTF_DECLARATION + RUNTIME_SOURCE))
    member = compile_objc(project, "member", "@implementation Member @end\n" + define_caller("call_nested", "Nested"))
    archive = project.create_archive("lib.a", member, compile_objc(project, "nested", "@implementation Nested @end"))
    source = define_caller("call_member", "Member") + define_caller("unused", "Missing")
    main = project.compile("main.c", source + "int main(void) { call_member(); }")
    error = project.get_link_error(main, runtime, archive)
    assert "undefined symbol" in error and "OBJC_CLASS_$_Missing" in error and "Nested" not in error
    image = project.link(main, runtime, archive, "-dead_strip")
    assert project.run(image).stdout == "Member run: 7\n"
    symbols = read_symbols(image)
    assert "_OBJC_CLASS_$_Nested" in symbols and not any("Missing" in name for name in symbols)


def test_stub_name_without_a_class_is_undefined(project):
    source = 'void stub(void) __asm("_objc_msgSendClass$run"); int main(void) { stub(); }'
    assert re.search(
        r"undefined symbol: _?objc_msgSendClass\$run\n", project.get_link_error(project.compile("a.c", source))
    )


@pytest.mark.parametrize("lto_option", ["-flto", "-flto=thin"])
def test_class_that_only_a_stub_name_refers_to_is_preserved_by_lto(project, lto_option):
    runtime = link_library(project, "objc", project.compile("runtime.c", PRINTF_DECLARATION + RUNTIME_SOURCE))
    class_source = """
        static struct { long fields[3]; char *name; } data = {.name = "Hidden"};
        __attribute__((visibility("hidden"))) void *hidden_class[5] __asm("_OBJC_CLASS_$_Hidden") = {[4] = &data};
    """
    main_source = """
        void send(long, long, int) __asm("_objc_msgSendClass$run:$_OBJC_CLASS_$_Hidden");
        int main(void) { send(0, 0, 8); }
    """
    archive = project.create_archive("libhidden.a", project.compile("hidden.c", class_source, "-O2", lto_option))
    main = project.compile("main.c", main_source, "-O2", lto_option)
    assert project.run(project.link(main, archive, runtime, "-dead_strip")).stdout == "Hidden run: 8\n"
