"""Creates a minimal Apple SDK for compiling and linking, from the headers and stubs in the ziglang package."""

import json
import shutil
from functools import cache, partial

lazy import yaml

from testkit.packages import fetch_macos_headers, fetch_zig_lib, get_cached_directory

ARM32_ARCHITECTURES = ("armv4t", "armv6", "armv7", "armv7s", "armv7k")
_PLATFORM_ARCHITECTURES = {
    "ios": ("arm64", "arm64e", *ARM32_ARCHITECTURES),
    "watchos": ("arm64", "arm64_32", "armv7k"),
    "tvos": ("arm64",),
}
# The compiler runtime functions that libSystem exports on 32-bit ARM.
_ARM32_BUILTINS = ["___divsi3", "___udivsi3", "___modsi3", "___umodsi3", "___divmodsi4", "___udivmodsi4"]
_ARM32_BUILTINS += ["___divdi3", "___udivdi3", "___moddi3", "___umoddi3"]
_ARM32_BUILTINS += ["__Unwind_SjLj_Register", "__Unwind_SjLj_Unregister", "__Unwind_SjLj_Resume"]


def _fetch_libsystem_stub():
    return fetch_zig_lib() / "libc/darwin/libSystem.tbd"


def _write_symbol_lists(output_directory):
    symbols_by_arch = {"x86_64": [], "arm64": []}
    for library in yaml.load_all(_fetch_libsystem_stub().read_text(), yaml.CBaseLoader):
        for export_section in library.get("exports", []) + library.get("reexports", []):
            for arch, symbols in symbols_by_arch.items():
                if any(target.startswith(arch) for target in export_section["targets"]):
                    symbols += export_section.get("symbols", []) + export_section.get("weak-symbols", [])
    (output_directory / "names.json").write_text(json.dumps(symbols_by_arch))


@cache
def load_system_symbols(arch):
    """Return the names that Apple's libSystem exports on `arch`, including those of its re-exported libraries."""
    cache_directory = get_cached_directory("system-symbols", _write_symbol_lists)
    symbols_by_arch = json.loads((cache_directory / "names.json").read_text())
    return frozenset(symbols_by_arch["x86_64"] if arch == "x86_64" else symbols_by_arch["arm64"] + _ARM32_BUILTINS)


def _format_stub(platform, install_name, symbols):
    """Return the text of a .tbd file that exports `symbols` on every architecture of `platform`."""
    targets = ", ".join(f"{arch}-{platform}" for arch in _PLATFORM_ARCHITECTURES.get(platform, ("arm64", "x86_64")))
    symbol_list = ",\n      ".join(f"'{symbol}'" for symbol in sorted(symbols) if not symbol.startswith("$ld$"))
    return (
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [ {targets} ]\n"
        f"install-name: '{install_name}'\ncurrent-version: 1356\n"
        f"exports:\n  - targets: [ {targets} ]\n    symbols: [ {symbol_list} ]\n...\n"
    )


def _write_stubs(platform, sdk_directory):
    stub_path = sdk_directory / "usr/lib/libSystem.tbd"
    stub_path.parent.mkdir(parents=True)
    if platform == "macos":
        shutil.copy(_fetch_libsystem_stub(), stub_path)
    else:
        stub_path.write_text(_format_stub(platform, "/usr/lib/libSystem.B.dylib", load_system_symbols("arm64")))
    for alias in ("libSystem.B.tbd", "libc.tbd", "libm.tbd"):
        shutil.copy(stub_path, stub_path.with_name(alias))
    stub_path.with_name("libiconv.tbd").write_text(_format_stub(platform, "/usr/lib/libiconv.2.dylib", ["_iconv"]))


@cache
def create_sdk(platform="macos"):
    """Return a -syslibroot directory for `platform`, with stubs for libSystem and the other libraries that rustc links.

    On macOS, usr/lib/libSystem.tbd is Apple's stub. On other platforms it is generated from that stub's symbols.
    """
    return get_cached_directory(f"system-root-{platform}", partial(_write_stubs, platform))


def get_compiler_flags(arch, platform, version):
    """Return clang's options to compile for `arch`, `platform` and `version` with macOS's libc headers."""
    os_name, _, environment = platform.replace("maccatalyst", "ios-macabi").partition("-")
    triple = f"{arch}-apple-{os_name}{version}-{environment}".rstrip("-")
    return ["-target", triple, "-nostdlibinc", "-idirafter", fetch_macos_headers(), "-Wno-unused-command-line-argument"]
