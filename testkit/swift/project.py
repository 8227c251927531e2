"""Compiles Swift modules in the build directory of a test."""

import sys

from testkit.apple_ld64 import compare_links
from testkit.packages import CACHE_DIRECTORY
from testkit.project import Project, create_sdk
from testkit.swift import toolchain
from testkit.tools import REPOSITORY_ROOT, run

RUN_TIMEOUT_SECONDS = 120


class SwiftProject(Project):
    """A Project that also compiles Swift. `flags` are passed to every invocation of the compiler."""

    def __init__(self, directory, arch="arm64", *flags, is_embedded=False, version=None):
        super().__init__(directory, arch, version=version)
        self.flags, self.is_embedded = flags, is_embedded
        self.emits_bitcode = any(flag.startswith("-lto=") for flag in flags)

    def _get_target_flags(self):
        if self.is_embedded:
            module_directory = toolchain.create_embedded_modules(self.arch)
            flags = ["-target", f"{self.arch}-apple-none-macho", "-enable-experimental-feature", "Embedded"]
        else:
            module_directory = toolchain.create_standard_modules(self.arch)
            flags = ["-target", f"{self.arch}-apple-macos{self.version}", "-disable-legacy-type-info"]
            flags += ["-disable-implicit-string-processing-module-import"]
            flags += [] if "-enable-objc-interop" in self.flags else ["-disable-objc-interop"]
        flags += ["-resource-dir", toolchain.get_resource_directory(), "-I", module_directory]
        flags += ["-module-cache-path", CACHE_DIRECTORY / "swift-module-cache"]
        return [*flags, "-Xcc", "-D__MACH__", "-Xcc", "-ffreestanding"]

    def _run_frontend(self, module_name, *arguments):
        common_flags = [*self._get_target_flags(), *self.flags, "-I", ".", "-parse-as-library"]
        frontend = toolchain.get_swift_tool("swift-frontend")
        run(frontend, "-frontend", *common_flags, "-module-name", module_name, *arguments, cwd=self.directory)

    def compile_module(self, module_name, source_paths, *flags):
        """Compile `source_paths` as a whole module to MODULE_NAME.swiftmodule, and return the path of its object."""
        object_path = self.directory / f"{module_name}.o"
        action = "-emit-bc" if self.emits_bitcode else "-c"
        output_flags = ["-o", object_path, "-emit-module-path", f"{module_name}.swiftmodule"]
        self._run_frontend(module_name, action, *source_paths, *flags, *output_flags)
        return object_path

    def compile_files(self, module_name, source_paths, *flags):
        """Compile each of `source_paths` to an object of its own, as a debug build does, and return their paths."""
        object_paths = [self.directory / f"{path.stem}.o" for path in source_paths]
        inputs = [argument for path in source_paths for argument in ("-primary-file", path)]
        outputs = [argument for path in object_paths for argument in ("-o", path)]
        self._run_frontend(module_name, "-c", *inputs, *flags, *outputs)
        return object_paths

    def link(self, *arguments, **options):
        return super().link(*arguments, "-L", toolchain.create_runtime_stubs(), **options)

    def compare_with_ld64(self, *arguments):
        """Link `arguments` with probelink and with Apple's ld64, and return the differences that no rule justifies."""
        input_paths = [self.directory / argument for argument in arguments if str(argument).endswith((".o", ".a"))]
        target_flags = ["-arch", self.arch, "-platform_version", self.platform, self.version, self.version]
        library_flags = ["-syslibroot", create_sdk(self.platform), "-L", toolchain.create_runtime_stubs(), "-lSystem"]
        command_line = [*target_flags, *arguments, *library_flags]
        comparison = compare_links(command_line, self.directory, self.directory, input_paths)
        assert comparison.has_images or comparison.differences, "both linkers failed"
        return comparison.differences

    def run_with_runtime(self, image):
        """Run the x86_64 executable `image` with the Swift runtime, and return its standard output."""
        command = [*toolchain.get_dynamic_loader_command(), sys.executable, "-m", "testkit.swift.runtime"]
        return run(*command, self.directory / image, cwd=REPOSITORY_ROOT, timeout=RUN_TIMEOUT_SECONDS).stdout
