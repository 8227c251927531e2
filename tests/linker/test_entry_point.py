"""Tests images whose entry point is an LC_UNIXTHREAD command, with or without dyld, and the -init option."""

import re

import pytest
import unicorn

from testkit import tools
from testkit.image_checks import allow_violations
from testkit.project import Project, find_reference_linker
from tests.linker.llvm_tools import read_symbol_addresses, run_objdump
from tests.linker.load_commands import find_commands, read_header, read_records, read_sections, read_segments

FIRMWARE_SOURCE = """
    __attribute__((weak, noinline)) int twice(int x) { return 2 * x; }
    int seven = 7, *pointer = &seven, (*function)(int) = twice, result;
    void halt(void) {}
    void (*volatile stop)(void) = halt;
    void begin(void) __asm__("start");
    void begin(void) { result = function(*pointer) + twice(14); stop(); }
"""
ARCHITECTURES = ["arm64", "x86_64", "armv7"]
EMULATOR_TARGETS = {
    "arm64": (unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, unicorn.arm64_const.UC_ARM64_REG_SP),
    "x86_64": (unicorn.UC_ARCH_X86, unicorn.UC_MODE_64, unicorn.x86_const.UC_X86_REG_RSP),
    "armv7": (unicorn.UC_ARCH_ARM, unicorn.UC_MODE_ARM, unicorn.arm_const.UC_ARM_REG_SP),
}
PAGE_SIZE, STACK_TOP = 0x1000, 0x7000_0000


@pytest.fixture(scope="module", params=ARCHITECTURES)
def project(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("firmware"), request.param)
    project.compile("firmware.c", FIRMWARE_SOURCE, "-O1", "-fno-stack-protector")
    return project


def link_firmware(project, options, linker="probelink", check=True):
    """Link firmware.o without libSystem. Return the output path, or the completed process if `check` is false."""
    platform_options = ["-platform_version", project.platform, project.version, project.version]
    arguments = ["-arch", project.arch, *platform_options, "firmware.o", *options.split(), "-o", linker]
    if linker == "probelink":
        with allow_violations("static-executable"):  # Firmware is not run by the kernel.
            result = tools.run_probelink("link", *arguments, cwd=project.directory, check=check)
    else:
        result = tools.run(find_reference_linker(linker), *arguments, cwd=project.directory)
    return project.directory / linker if check else result


def read_initial_register(image, name):
    return int(re.search(rf"\b[re]?{name} +(0x\w+)", find_commands(image, "LC_UNIXTHREAD")[0]["text"])[1], 16)


def read_entry_point(image, arch):
    return read_initial_register(image, "ip" if arch == "x86_64" else "pc")


def read_relocation_offsets(image):
    return [int(offset, 16) for offset in re.findall(r"^(\w{8}) False", run_objdump(image, "-r"), re.MULTILINE)]


def read_segment_layout(image, field_names):
    """Return the values of `field_names` for each segment of `image` except __LINKEDIT."""
    loaded_segments = [segment for name, segment in read_segments(image).items() if name != "__LINKEDIT"]
    return [[segment[field_name] for field_name in field_names] for segment in loaded_segments]


def read_command_types(image):
    return {record.get("cmd") for record in read_records(image)}


def boot_image(image, arch, slide=0):
    """Load `image` at `slide` as a boot loader does, run it until `halt`, and return the value of `result`."""
    emulator_arch, mode, stack_pointer = EMULATOR_TARGETS[arch]
    emulator, contents, pointer_size = unicorn.Uc(emulator_arch, mode), image.read_bytes(), 4 if arch == "armv7" else 8
    loaded_segments = [
        segment for name, segment in read_segments(image).items() if name not in ("__PAGEZERO", "__LINKEDIT")
    ]
    extents = [(int(segment["vmaddr"], 16) + slide, int(segment["vmsize"], 16)) for segment in loaded_segments]
    for page in {
        page for start, size in extents for page in range(start // PAGE_SIZE, -(-(start + size) // PAGE_SIZE))
    }:
        emulator.mem_map(page * PAGE_SIZE, PAGE_SIZE)
    for segment, (start, _) in zip(loaded_segments, extents, strict=True):
        emulator.mem_write(start, contents[int(segment["fileoff"]) :][: int(segment["filesize"])])
    # Relocation offsets are relative to the first segment: the first writable one on x86_64, and __PAGEZERO on armv7.
    candidates = read_segments(image).values() if arch == "armv7" else loaded_segments
    base_segment = next(segment for segment in candidates if arch != "x86_64" or "w" in segment["initprot"])
    for fixup_address in (
        int(base_segment["vmaddr"], 16) + slide + offset for offset in read_relocation_offsets(image)
    ):
        value = int.from_bytes(emulator.mem_read(fixup_address, pointer_size), "little") + slide
        emulator.mem_write(fixup_address, value.to_bytes(pointer_size, "little"))
    emulator.mem_map(STACK_TOP - PAGE_SIZE, PAGE_SIZE)
    emulator.reg_write(stack_pointer, read_initial_register(image, "sp") or STACK_TOP)
    symbol_addresses = read_symbol_addresses(image)
    emulator.emu_start(read_entry_point(image, arch) + slide, symbol_addresses["_halt"] + slide, count=1000)
    return int.from_bytes(emulator.mem_read(symbol_addresses["_result"] + slide, 4), "little")


@pytest.mark.parametrize(
    "options",
    [
        "-static",
        "-static -pie -dead_strip -u _halt",
        "-static -stack_size 0x8000 -pagezero_size 0x4000",
        "-static -stack_size 0x8000 -stack_addr 0x10000000 -pagezero_size 0x4000",
        "-preload",
        "-preload -pie -segaddr __TEXT 0x40000",
        "-preload -segaddr __TEXT 0x20000000 -segaddr __DATA 0x10000",
        "-preload -segment_order __DATA:__TEXT -seg1addr 0x8000",
        "-preload -segalign 0x20 -rename_segment __TEXT __ROM -segprot __ROM rx rx",
    ],
)
def test_image_without_dyld_runs_and_matches_the_ld64_layout(project, options):
    actual, expected = link_firmware(project, options), link_firmware(project, options, "ld64")
    slide = 0x40000 if "-pie" in options else 0
    assert boot_image(actual, project.arch, slide) == boot_image(expected, project.arch, slide) == 42
    assert read_header(actual) == read_header(expected)
    assert read_initial_register(actual, "sp") == read_initial_register(expected, "sp")
    assert len(read_relocation_offsets(actual)) == len(read_relocation_offsets(expected))
    field_names = ["segname", "initprot"]
    if "-segalign" not in options:
        field_names += ["vmaddr", "vmsize", "fileoff", "filesize"]
    assert read_segment_layout(actual, field_names) == read_segment_layout(expected, field_names)
    optional_commands = {"LC_DYSYMTAB", "LC_SOURCE_VERSION"}
    assert read_command_types(actual) - optional_commands == read_command_types(expected) - optional_commands


def test_section_order_orders_sections(project):
    options = "-preload -rename_section __DATA __data __DATA __late -sectcreate __DATA __early firmware.c"
    for order in (["__late", "__early"], ["__early", "__late"]):
        for linker in ("probelink", "ld64"):
            image = link_firmware(project, f"{options} -section_order __DATA {':'.join(order)}", linker)
            assert [name for _, name in read_sections(image) if name in order] == order


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("-static -e _nothing", "undefined symbol: _nothing"),
        ("-static -undefined dynamic_lookup", "require dyld"),
        ("-preload -dylib", "apply only to executables"),
        ("-preload -segaddr __TEXT 0x1000 -segaddr __DATA 0x1000", "it overlaps"),
        ("-static -stack_size 0x1000000000000", "cannot end at"),
        ("-static -stack_addr 0x8000", "-stack_addr requires -stack_size"),
    ],
)
def test_invalid_static_or_preload_options_are_rejected(project, options, expected_message):
    result = link_firmware(project, options, check=False)
    assert result.returncode == 1 and expected_message in result.stderr


@pytest.mark.parametrize(("arch", "version"), [("x86_64", "10.6"), ("armv7", "5.0")])
def test_old_deployment_target_starts_in_crt1(tmp_path, arch, version):
    project = Project(tmp_path, arch, version=version)
    main_object = project.compile("main.c", "int main(void) { return 3; }")
    crt1_object = project.compile("crt1.c", 'int main(void); void go(void) __asm__("start"); void go(void) { main(); }')
    for linker in ("ld64", "probelink"):
        image = project.link(main_object, crt1_object, "-dead_strip", linker=linker).output_path
        assert read_entry_point(image, arch) & ~1 == read_symbol_addresses(image)["start"]
        assert not find_commands(image, "LC_MAIN")
        assert find_commands(image, "LC_LOAD_DYLINKER") and find_commands(image, "LC_DYLD_INFO_ONLY")
    without_crt1 = project.link(main_object)
    assert "needs macOS 10.8 or iOS 6" in without_crt1.stderr and project.run(without_crt1, check=False).returncode == 3


@pytest.mark.parametrize("fixup_option", ["-fixup_chains", "-no_fixup_chains"])
def test_init_function_runs_before_other_initializers(tmp_path, fixup_option):
    project = Project(tmp_path, "arm64")
    library_object = project.compile(
        "lib.c", 'int puts(char *); __attribute__((constructor)) void f(void) { puts("second"); }'
    )
    init_archive = project.create_archive(
        "first.a", project.compile("first.c", 'int puts(char *); void g(void) { puts("first"); }')
    )
    options = ["-dylib", "-dead_strip", "-no_exported_symbols", fixup_option, library_object, init_archive]
    dylib = project.link(*options, "-init", "_g", output_path="lib.dylib")
    assert project.run(project.link(project.compile("main.c", "int main(void) {}"), dylib)).stdout == "first\nsecond\n"
    assert "undefined symbol: _h" in project.link(*options, "-init", "_h", check=False).stderr
    assert "lib.o has an initializer" in project.link(*options, "-no_inits", check=False).stderr
    project.link("-dylib", "-all_load", init_archive, "-no_inits")
