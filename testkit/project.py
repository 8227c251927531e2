"""Compiles, links and runs Mach-O programs from source code that a test provides as strings."""

from pathlib import Path
from textwrap import dedent

from testkit import loader, tools
from testkit.loader.cxx import build_cxx_runtime, get_cxx_flags
from testkit.loader.sdk import ARM32_ARCHITECTURES, create_sdk, get_compiler_flags
from testkit.packages import fetch_apple_ld64

__all__ = ["Project", "create_sdk", "find_reference_linker"]

# For a more recent watchOS, Apple's ld64 writes 32-bit chained fixups, which llvm-objdump cannot decode.
_DEFAULT_OS_VERSIONS = {"macos": "13.0", "watchos": "6.0"}


def _get_default_platform(arch):
    if arch in ("arm64_32", "armv7k"):
        return "watchos"
    return "ios" if arch in ARM32_ARCHITECTURES else "macos"


def find_reference_linker(name):
    """Return the path of the linker `name`, which is "lld" or "ld64"."""
    return {"lld": lambda: tools.get_llvm_tool("ld64.lld"), "ld64": fetch_apple_ld64}[name]()


class Project:
    """A build directory for one target. The methods resolve relative paths against `directory`."""

    def __init__(self, directory, arch="arm64", platform=None, version=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.arch = arch
        self.platform = platform or _get_default_platform(arch)
        self.version = version or _DEFAULT_OS_VERSIONS.get(
            self.platform, "9.0" if arch in ARM32_ARCHITECTURES else "16.0"
        )

    def write_file(self, filename, text):
        """Write `text`, dedented and followed by a newline, to `filename`, and return the file's path."""
        path = self.directory / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text) + "\n")
        return path

    def compile(self, filename, source, *flags):
        """Write `source` to `filename`, compile it, and return the path of the object, which has the suffix .o."""
        object_path = self.write_file(filename, source).with_suffix(".o")
        target_flags = get_compiler_flags(self.arch, self.platform, self.version)
        include_flags = get_cxx_flags() if filename.endswith((".cpp", ".cc", ".mm")) else []
        arguments = [*include_flags, *target_flags, *flags, "-c", filename, "-o", object_path]
        tools.run(tools.get_llvm_tool("clang"), *arguments, cwd=self.directory)
        return object_path

    def create_archive(self, filename, *objects):
        path = self.directory / filename
        path.unlink(missing_ok=True)
        tools.run(tools.get_llvm_tool("llvm-ar"), "--format=darwin", "rcs", path, *objects, cwd=self.directory)
        return path

    def get_libcxx(self, static=False):
        """Return the path of the C++ runtime and unwinder: an archive if `static` is true, and otherwise a dylib."""
        return build_cxx_runtime(self.arch) / ("libc++.a" if static else "libc++.dylib")

    def link(self, *arguments, linker="probelink", output_path="a.out", check=True, **options):
        """Run `linker` ("probelink", "lld" or "ld64") on `arguments` for this target, and return a LinkResult."""
        target_flags = ["-arch", self.arch, "-platform_version", self.platform, self.version, self.version]
        libraries = [] if "-r" in arguments else ["-lSystem"]
        command_line = [
            *target_flags,
            "-syslibroot",
            create_sdk(self.platform),
            *arguments,
            *libraries,
            "-o",
            output_path,
        ]
        if linker == "probelink":
            process = tools.run_probelink("link", *command_line, cwd=self.directory, check=check, **options)
        else:
            process = tools.run(
                find_reference_linker(linker), *command_line, cwd=self.directory, check=check, **options
            )
        return LinkResult(process, self.directory / output_path)

    def run(self, image, *arguments, **options):
        """Run the executable `image` in the test loader. `loader.run` documents `options` and the result."""
        return loader.run(self.directory / image, *arguments, **{"cwd": self.directory, **options})


class LinkResult:
    """The exit status and diagnostics of a link. As a path-like object, it refers to `output_path`."""

    def __init__(self, process, output_path):
        self.returncode, self.stdout, self.stderr = process.returncode, process.stdout, process.stderr
        self.output_path = output_path

    def __fspath__(self):
        return str(self.output_path)
