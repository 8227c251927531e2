"""A small program that uses every feature that the structural diff compares."""

from testkit.project import Project
from testkit.structure import LD64_OPTIONS, LLD_OPTIONS

MAIN_SOURCE = """
int puts(const char *), other(int), catch_int(int);
extern int optind, shared[];
extern void missing(void) __attribute__((weak_import));
int table[64] = {1, 2, 3}, zeros[64];
int *table_pointer = &table[5], *zeros_pointer = &zeros[5], *imported = &optind + 1;
const char *greeting = "hello";
static volatile int counter = 1;
int trace;

__attribute__((constructor)) static void initialize_first(void) { trace = trace * 10 + optind; }
__attribute__((constructor)) static void initialize_second(void) { trace = trace * 100 + optind; }
__attribute__((noinline)) static int helper(int value) { return value + counter++; }
__attribute__((noinline, weak)) int overridable(int value) { return value - 1; }
__attribute__((noinline)) int identical_a(int value) { return value * 3; }
__attribute__((noinline)) int identical_b(int value) { return value * 3; }
__attribute__((noinline)) int *get_address(void) { return &table[8]; }
typedef double pair __attribute__((vector_size(16)));
pair scale(pair x) { return x * (pair){1.2345, 6.789}; }
int call_identical(int value) { return identical_a(value) + 1; }
int call_helper(int value) { return helper(value) + 1; }
int choose(int value) {
  switch (value) {
  case 0: return puts("zero");
  case 1: return helper(7);
  case 2: return other(9);
  case 3: return overridable(shared[2]);
  case 4: return identical_b(5) + 2;
  case 5: return catch_int(1);
  }
  return 0;
}
int main(int argc, char **argv) { return missing ? 1 : choose(argc); }
"""

OTHER_SOURCE = """
int puts(const char *), shared[4] = {4, 5, 6, 7};
static volatile int counter = 1;
__attribute__((noinline)) static int helper(int value) { return value + counter++; }
int other(int value) { return helper(value) + puts("zero"); }
"""

EXCEPTIONS_SOURCE = """
extern "C" int other(int);
thread_local int depth = 1, width = 2;
extern "C" int catch_int(int value) { try { return other(depth++); } catch (int error) { return error; } }
extern "C" int catch_long(int value) { try { return other(width++) + 1; } catch (long) { return 2; } }
"""

# Compact unwind cannot encode .cfi_escape, so each of these functions has an FDE.
DWARF_SOURCE = """
.globl _dwarf_a, _dwarf_b
.p2align 2
_dwarf_a: .cfi_startproc
  .cfi_escape 0x2e, 0x10
  ret
  .cfi_endproc
.p2align 2
_dwarf_b: .cfi_startproc
  .cfi_escape 0x2e, 0x10
  ret
  .cfi_endproc
.data_region
  .long 0x12345678
.end_data_region
.subsections_via_symbols
"""

SYMBOL_ORDER = """_other _identical_b _dwarf_b _catch_long _choose _main _initialize_second _shared _greeting
    _table_pointer _counter _helper"""


class Sample:
    def __init__(self, directory, arch):
        self.project = project = Project(directory, arch)
        main_flags, other_flags = (["-mthumb"], ["-marm"]) if arch == "armv7" else ([], [])
        self.object_paths = [
            project.compile("main.c", MAIN_SOURCE, "-O1", "-g", "-fno-common", *main_flags),
            project.compile("other.c", OTHER_SOURCE, "-O1", "-g", *other_flags),
            project.compile("exceptions.cpp", EXCEPTIONS_SOURCE, "-O1"),
        ]
        if arch in ("arm64", "x86_64"):
            self.object_paths.append(project.compile("dwarf.s", DWARF_SOURCE))
        project.write_file("order.txt", "\n".join(SYMBOL_ORDER.split()))

    def link(self, output_path, *options, linker="lld"):
        comparison_options = LLD_OPTIONS if linker == "lld" else LD64_OPTIONS
        arguments = [*self.object_paths, *comparison_options, "-undefined", "dynamic_lookup", *options]
        return self.project.link(*arguments, linker=linker, output_path=output_path).output_path
