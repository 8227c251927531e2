"""ARM, Thumb and arm64_32 programs run under Unicorn."""

import signal
import subprocess

import pytest

from testkit.loader import LoadError
from tests.testkit.loader.support import create_reference_project


@pytest.fixture(params=["armv7", "armv7s", "armv7k", "armv6", "arm64_32"])
def project(request, tmp_path):
    return create_reference_project(tmp_path, request.param)


def test_arm_and_thumb_code_call_each_other_across_images(project):
    thumb_flags, arm_flags = ([], []) if project.arch == "arm64_32" else (["-mthumb"], ["-marm"])
    # On arm64_32, ld64.lld 22 zeroes the first 4 bytes of __data, after the lazy pointers. `padding` occupies them.
    library_source = """
        int puts(const char *), padding = 1, base = 100;
        __attribute__((constructor)) static void initialize(void) { puts("start"); }
        int apply(int (*function)(int), int value) { return function(value) + base; }"""
    helpers_source = """
        int padding = 1, double_value(int);
        int compute_quotient(int value) { return double_value(value) / (value - 18); }"""
    main_source = r"""
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        extern int base;
        int double_value(int value) { return 2 * value; }
        int compute_quotient(int), apply(int (*)(int), int), (*table[])(int) = {double_value, compute_quotient};
        static void handle_exit(void) { fputs("end", stderr); }
        int main(int argc, char **argv) {
          atexit(handle_exit);
          base += argc;
          printf("%d %d %d %s\n",
                 compute_quotient(21), apply(table[0], 4), apply(table[1], 15), strcpy(malloc(9), argv[1]));
          printf("%.2f %d %lld %#x %5.1f%%\n", 2.5, -1, 1LL << 40, 255, 0.5);
          return 3;
        }"""
    dylib = project.link(
        project.compile("library.c", library_source, *thumb_flags), "-dylib", output_path="libapply.dylib"
    )
    program = project.link(
        project.compile("helpers.c", helpers_source, *arm_flags),
        project.compile("main.c", main_source, *thumb_flags),
        dylib,
    )
    result = project.run(program, "word", check=False)
    assert result.stdout == "start\n14 110 92 word\n2.50 -1 1099511627776 0xff   0.5%\n"
    assert (result.returncode, result.stderr) == (3, "end")
    assert {"_apply", "_printf"} <= set(result.bound_lazily)


def test_thread_locals_are_initialized_and_writable(project):
    source = "__thread int first = 4, second; int main(void) { second += 3; return 10 * first + second; }"
    assert project.run(project.link(project.compile("main.c", source)), check=False).returncode == 43


@pytest.mark.parametrize("project", ["armv7", "arm64_32"], indirect=True)
def test_crashes_exits_load_errors_and_timeouts_are_reported(project):
    def build_program(source):
        return project.link(project.compile("main.c", source), "-U", "_missing")

    crash_result = project.run(build_program('int main(void) { *(volatile char *)"text" = 0; }'), check=False)
    assert crash_result.returncode == -signal.SIGSEGV and "_main+" in crash_result.stderr
    kqueue_program = build_program("int kqueue(); int main(void) { kqueue(); }")
    assert "_kqueue, which" in project.run(kqueue_program, check=False).stderr
    assert project.run(build_program("void exit(int); int main(void) { exit(5); }"), check=False).returncode == 5
    with pytest.raises(LoadError, match="symbol not found: _missing"):
        project.run(build_program("int missing(void); int main(void) { missing(); }"))
    with pytest.raises(subprocess.TimeoutExpired):
        project.run(build_program("int main(void) { for (;;); }"), timeout=0.1)
