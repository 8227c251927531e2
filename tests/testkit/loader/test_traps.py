"""The loader installs traps at the DTrace probe sites in ld64.lld's output."""

import signal

import pytest

from testkit import tools
from testkit.loader import LoadError, Trap
from testkit.loader.image import Image

SOURCE = r"""
    #include <stdio.h>
    void fire_probe(const char *, long, long, long, long, long, long, long, long, long)
        __asm__("___dtrace_probe$demo$event$v1");
    int is_enabled(void) __asm__("___dtrace_isenabled$demo$event$v1");
    void emit_events(void) {
      for (int i = 0; i < 2; i++)
        if (is_enabled()) fire_probe("text", i, 2, 3, 4, 5, 6, 7, 8, 9), puts("fired");
    }"""
# The offset from a site's relocation to the address at which the kernel installs the trap.
TRAP_OFFSETS = {"x86_64": {"probe": -1, "isenabled": 2}, "arm64": {"probe": 0, "isenabled": 0}}


def find_trap_addresses(project, object_path, image):
    """Return the trap addresses of the probe site and the is-enabled site in `image`."""
    function_address = Image(image).exports["_emit_events"].address
    listing = tools.run(tools.get_llvm_tool("llvm-objdump"), "-r", object_path).stdout
    relocations = [line.split() for line in listing.splitlines() if line.strip()]
    return [
        next(
            function_address + int(fields[0], 16) + offset
            for fields in relocations
            if fields[-1].startswith(f"___dtrace_{kind}$")
        )
        for kind, offset in TRAP_OFFSETS[project.arch].items()
    ]


@pytest.mark.parametrize("dylib_name", [None, "libprobes.dylib"])
def test_probes_fire_only_when_enabled(classic_project, dylib_name):
    probe_object = classic_project.compile("probes.c", SOURCE)
    provider = classic_project.link(probe_object, "-dylib", output_path=dylib_name) if dylib_name else probe_object
    main_object = classic_project.compile("main.c", "void emit_events(void); int main(void) { emit_events(); }")
    executable = classic_project.link(main_object, provider)
    probe_image = provider if dylib_name else executable
    probe_address, is_enabled_address = find_trap_addresses(classic_project, probe_object, probe_image)
    assert classic_project.run(executable).stdout == ""

    probe_trap = Trap(probe_address, strings=(0,), image=dylib_name)
    is_enabled_trap = Trap(is_enabled_address, image=dylib_name)
    result = classic_project.run(executable, traps=[probe_trap, is_enabled_trap])
    assert [hit.trap for hit in result.hits] == [is_enabled_trap, is_enabled_trap]

    result = classic_project.run(executable, traps=[probe_trap, is_enabled_trap._replace(result=1)])
    assert result.stdout == "fired\nfired\n"
    expected_arguments = [("text", iteration, *range(2, 10)) for iteration in (0, 1)]
    assert [hit.arguments for hit in result.hits if hit.trap == probe_trap] == expected_arguments


def test_trap_outside_a_probe_site_is_rejected(classic_project):
    executable = classic_project.link(classic_project.compile("main.c", "int main(void) {}"))
    with pytest.raises(LoadError, match="no probe site"):
        classic_project.run(executable, traps=[Trap(Image(executable).exports["_main"].address)])


def test_trap_instruction_in_the_program_terminates_it(classic_project):
    executable = classic_project.link(classic_project.compile("main.c", "int main(void) { __builtin_debugtrap(); }"))
    assert classic_project.run(executable, check=False).returncode == -signal.SIGTRAP
