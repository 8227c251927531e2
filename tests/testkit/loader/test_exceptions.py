"""C++ programs run under the loader, and exceptions are unwound with the unwind tables of each image."""

import pytest

from testkit import tools
from testkit.loader.image import Image

THROWER_SOURCE = """
    #include <stdexcept>
    extern "C" int puts(const char *);
    struct Guard { ~Guard() { puts("unwound"); } };
    extern "C" void fail() { Guard guard; throw std::range_error("out of range"); }"""
CATCHER_SOURCE = """
    #include <stdexcept>
    extern "C" int puts(const char *);
    extern "C" void forward();
    int main() { try { forward(); } catch (const std::runtime_error &error) { puts(error.what()); } }"""
# Compact unwind cannot encode .cfi_escape, so these frames are described in __eh_frame.
FORWARDER_INSTRUCTIONS = {
    "x86_64": "push %rbx; .cfi_def_cfa_offset 16; .cfi_escape 0x2e, 0; call _fail; pop %rbx; ret",
    "arm64": "str x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset w30, -16; .cfi_escape 0x2e, 0; bl _fail",
}


def build_program_and_dylib(project):
    body = FORWARDER_INSTRUCTIONS[project.arch]
    assembly = f".globl _forward; .p2align 2; _forward:; .cfi_startproc; {body}; .cfi_endproc"
    objects = project.compile("thrower.cpp", THROWER_SOURCE), project.compile("forward.s", assembly.replace("; ", "\n"))
    library = project.link(*objects, project.get_libcxx(), "-dylib", output_path="libthrower.dylib")
    return project.link(project.compile("main.cpp", CATCHER_SOURCE), library, project.get_libcxx()), library.output_path


def test_exception_propagates_across_a_dylib_boundary(project):
    executable, library = build_program_and_dylib(project)
    assert "FDE" in tools.run(tools.get_llvm_tool("llvm-dwarfdump"), "--eh-frame", library).stdout
    assert project.run(executable).stdout == "unwound\nout of range\n"


@pytest.mark.parametrize("arch", ["x86_64"])
@pytest.mark.parametrize(
    ("section_name", "expected_message"), [("__unwind_info", "uncaught exception"), ("__eh_frame", "libunwind")]
)
def test_unwinding_fails_if_an_unwind_section_is_zeroed(classic_project, section_name, expected_message):
    executable, library = build_program_and_dylib(classic_project)
    image = Image(library)
    _, offset, size, _ = next(section for section in image.sections if section.name == section_name)
    library.write_bytes(image.data[:offset] + bytes(size) + image.data[offset + size :])
    result = classic_project.run(executable, check=False)
    assert result.returncode < 0 and "out of range" not in result.stdout
    assert expected_message in result.stderr


@pytest.mark.parametrize("is_static", [False, True])
def test_standard_library_streams_threads_and_destructors_work(classic_project, is_static):
    source = """
        #include <iostream>
        #include <thread>
        #include <vector>
        struct Logger { std::string text; ~Logger() { std::cout << text << std::endl; } };
        Logger global_logger{"static"};
        thread_local Logger thread_logger{"thread"};
        int main() {
          std::thread([] { thread_logger.text += " done"; }).join();
          double number;
          std::cin >> number;
          try { (void)std::vector<int>(2).at(3); } catch (std::out_of_range &) { std::cout << 2 * number << ' ' << 7; }
        }"""
    executable = classic_project.link(
        classic_project.compile("main.cpp", source), classic_project.get_libcxx(is_static)
    )
    assert classic_project.run(executable, input="1.25").stdout == "thread done\n2.5 7static\n"
