"""Valid images that Apple's ld64 links, so that the tests of the rules do not depend on probelink's linker."""

from functools import cache

from testkit.project import Project

PROGRAM_SOURCE = """
    int puts(const char *);
    __thread int first = 1, second = 2;
    int counter, *pointers[] = {&counter, &counter + 1};
    int (*const function_pointer)(const char *) = puts;
    __attribute__((weak)) int weak_function(void) { return first + second; }
    __attribute__((constructor)) static void initialize(void) { counter = puts("start"); }
    static void clean_up(int *value) { puts("end"); }
    int (*volatile callback)(void) = weak_function;
    int main(void) { __attribute__((cleanup(clean_up))) int value = 0; return callback(); }
    int __gcc_personality_v0(void) { return 0; }
"""
# The escape, a DW_CFA_nop, has no compact encoding, so the function needs an FDE. An image for macOS 10.5 needs
# a function of this name.
ASSEMBLY_SOURCE = """
    .p2align 2
    .private_extern dyld_stub_binding_helper
    dyld_stub_binding_helper:
    .cfi_startproc
    .cfi_escape 0
    nop
    .cfi_endproc
"""
DYLIB = ("-dylib", "-install_name", "@rpath/libsample.dylib")
# The architecture, the platform, the version of both the minimum OS and the SDK, and the options of each sample.
SAMPLES = {
    "chained": ("arm64", "macos", "26.0", ["-rpath", "/first", "-rpath", "/other"]),
    "classic": ("x86_64", "macos", "26.0", ["-no_fixup_chains", "-no_adhoc_codesign"]),
    "classic-arm64": ("arm64", "macos", "11.0", []),
    "signed-intel": ("x86_64", "macos", "13.0", ["-adhoc_codesign"]),
    "dylib": ("arm64", "macos", "26.0", [*DYLIB, "-liconv", "-reexported_symbols_list", "reexports"]),
    "old": ("x86_64", "macos", "10.13", ["-rpath", "/first", "-rpath", "/other"]),
    "relocations": ("x86_64", "macos", "10.5", DYLIB),
    "ios": ("arm64", "ios", "17.0", []),
    "simulator": ("arm64", "ios-simulator", "14.0", []),
    "arm64e": ("arm64e", "macos", "14.0", DYLIB),
    "arm64e-addresses": ("arm64e", "ios", "14.0", []),
    "arm64e-threaded": ("arm64e", "macos", "11.0", []),
    "arm64_32": ("arm64_32", "watchos", "9.0", ["-fixup_chains"]),
    "armv7": ("armv7", "ios", "9.0", []),
}
LIBSYSTEM_STUB = """
    --- !tapi-tbd
    tbd-version: 4
    targets: [ TARGET ]
    install-name: /usr/lib/libSystem.B.dylib
    exports:
      - targets: [ TARGET ]
        symbols: [ _puts, _abort, __tlv_bootstrap, dyld_stub_binder, __Unwind_Resume, __Unwind_SjLj_Register,
                   __Unwind_SjLj_Unregister, __Unwind_SjLj_Resume, ___gcc_personality_sj0 ]
    ...
"""


@cache
def link_sample(name, parent_directory):
    """Return the contents of the sample `name`, which is built once under `parent_directory`."""
    arch, platform, version, options = SAMPLES[name]
    project = Project(parent_directory / name, arch, platform, version)
    project.write_file("libSystem.tbd", LIBSYSTEM_STUB.replace("TARGET", f"{arch}-{platform}").lstrip("\n"))
    project.write_file("reexports", "_iconv")
    flags = ["-fexceptions", *(["-D__thread="] if version == "10.5" else [])]
    objects = [project.compile("main.c", PROGRAM_SOURCE, *flags), project.compile("extra.s", ASSEMBLY_SOURCE)]
    return project.link(*objects, "-L.", *options, linker="ld64").output_path.read_bytes()
