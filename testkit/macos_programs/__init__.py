"""Links programs through the compiler drivers, and runs them. On a Mac, the real SDK, dyld and codesign are used.

`python -m testkit.macos_programs` needs only the standard library. The tests replace the methods of `MacHost` that
need a Mac, and run the same cases.
"""

from pathlib import Path

from testkit.tools import run

SOURCE_DIRECTORY = Path(__file__).with_name("sources")
# Each case is linked with each of these sets of options. An x86_64 image is signed only on request.
LINK_OPTIONS_BY_VARIANT = {
    "default": ["-adhoc_codesign"],
    "optimized": ["-adhoc_codesign", "-dead_strip", "--icf=safe", "-objc_category_merging"],
    "classic-fixups": ["-adhoc_codesign", "-no_fixup_chains"],
}


class MacHost:
    """Builds and runs programs in `directory`, with the probelink commands in `bin_directory`."""

    def __init__(self, bin_directory, directory, link_options):
        self.bin_directory, self.directory, self.link_options = bin_directory, directory, link_options

    def run_command(self, *command):
        return run(*command, cwd=self.directory, timeout=300)

    def run_probelink(self, *arguments):
        return self.run_command(self.bin_directory / "probelink", *arguments)

    def get_clang_command(self, is_cxx):
        return ["xcrun", "clang++" if is_cxx else "clang"]

    def link_image(self, output_name, *arguments):
        """Compile and link `arguments` with clang. Each argument that names a file of SOURCE_DIRECTORY refers to it."""
        driver = self.get_clang_command(is_cxx=any(argument.endswith(".cpp") for argument in arguments))
        paths = [SOURCE_DIRECTORY / name if (SOURCE_DIRECTORY / name).is_file() else name for name in arguments]
        self.run_driver([*driver, f"--ld-path={self.bin_directory}/ld64.probelink", "-O2", "-g", *paths], output_name)

    def link_swift_image(self, output_name, source_name):
        driver = ["xcrun", "swiftc", f"-ld-path={self.bin_directory}/ld64.probelink"]
        self.run_driver([*driver, SOURCE_DIRECTORY / source_name], output_name)

    def run_driver(self, command, output_name):
        """Run the driver's `command`. Assert that probelink was the linker, and that the image is valid."""
        options = [argument for option in ("-v", *self.link_options) for argument in ("-Xlinker", option)]
        process = self.run_command(*command, *options, "-o", output_name)
        messages = process.stdout + process.stderr
        assert any(line.startswith("probelink,") for line in messages.splitlines()), f"another linker ran:\n{messages}"
        self.verify_signature(output_name)
        self.run_probelink("check", output_name)

    def verify_signature(self, name):
        self.run_command("codesign", "--verify", "--strict", name)

    def run_program(self, name):
        return self.run_command(self.directory / name).stdout

    def trace_program(self, name):
        """Run `name` with the probe of provider.d enabled, and return the argument of each firing."""
        script = 'sample$target:::value { printf("%d\\n", (int)arg0); }'
        self.run_command("sudo", "-n", "dtrace", "-q", "-Z", "-o", "trace.txt", "-n", script, "-c", f"./{name}")
        return [int(word) for word in (self.directory / "trace.txt").read_text().split()]

    def assert_output(self, name, expected):
        actual = self.run_program(name)
        assert actual == expected, f"{name} printed {actual!r}, expected {expected!r}"


def link_dylib(host, name, source_name):
    """Link the dylib `name`, and return the arguments that link a program to it."""
    host.link_image(name, source_name, "-dynamiclib", "-install_name", f"@rpath/{name}")
    return [name, "-Wl,-rpath,@executable_path"]


def check_c(host):
    host.link_image("data", "data.c")
    host.assert_output("data", "rebased pointer 7 1\n")


def check_dylibs(host):
    host.link_image("client", "client.c", "-rdynamic", *link_dylib(host, "libsample.dylib", "library.c"))
    host.link_image("plugin.bundle", "plugin.c", "-bundle", "-bundle_loader", "client")
    host.assert_output("client", "6 2 9\n")


def check_thread_locals(host):
    host.link_image("threads", "thread_locals.c", *link_dylib(host, "libsample.dylib", "library.c"))
    host.assert_output("threads", "8 1 41\n8 1 41\n9 2 42\n")


def check_exceptions(host):
    host.link_image("catcher", "catcher.cpp", *link_dylib(host, "libthrower.dylib", "thrower.cpp"))
    host.assert_output("catcher", "unwound\ncaught\n")


def check_objc(host):
    host.link_image("classes", "classes.m", "-lobjc")
    host.assert_output("classes", "loaded\n2 1 1\n")


def check_swift(host):
    host.link_swift_image("shapes", "shapes.swift")
    host.assert_output("shapes", "9 side\ntrue\nFailure\n")


def check_lto(host):
    for mode in ("full", "thin"):
        host.link_image(f"sum-{mode}", "sum.c", "library.c", f"-flto={mode}")
        host.assert_output(f"sum-{mode}", "42\n")


def check_dtrace(host):
    host.run_probelink("dtrace", "header", SOURCE_DIRECTORY / "provider.d", "-o", "provider.h")
    host.link_image("probes", "probes.c", "-I.")
    host.assert_output("probes", "enabled 0\n")
    arguments = host.trace_program("probes")
    assert arguments == [42], f"the probe fired with the arguments {arguments}, expected [42]"


CASES = {
    "c": check_c,
    "dylibs": check_dylibs,
    "thread-locals": check_thread_locals,
    "exceptions": check_exceptions,
    "objc": check_objc,
    "swift": check_swift,
    "lto": check_lto,
    "dtrace": check_dtrace,
}
