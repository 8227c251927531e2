"""Tests that a random combination of options produces either an image that LLVM can read or a ProbelinkError."""

import random
import re

from probelink.linker.options.table import OPTIONS
from testkit.project import Project, create_sdk
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_objdump

SOURCE = """
    int puts(const char *), n, *p = &n;
    __attribute__((weak)) int weak_function(void) { return *p; }
    void begin(void) __asm__("start");
    void begin(void) { weak_function(); }
    int main(void) { return puts("hi") + weak_function(); }
"""
FILE_OPERANDS = ["names", "lib.a", "lib.dylib", "missing"]
OPERAND_VALUES = {
    "hex": ["0", "1", "20", "0x1000", "0x4000", "0x100000", "0x200000000", "0x3fffffffffffc000", "-1"],
    "segment": ["__TEXT", "__DATA", "__DATA_CONST", "__LINKEDIT", "__PAGEZERO", "__NEW"],
    "section": ["__text", "__data", "__got", "__stubs", "__common", "__cstring", "__new"],
    "symbol": ["_main", "_weak_function", "_puts", "_n", "start", "_absent", "__mh_execute_header"],
    "treatment": ["error", "warning", "suppress", "dynamic_lookup", "weak"],
    "a:b:c": ["__DATA:__TEXT", "__LINKEDIT:__DATA", "__data:__common:__text", ""],
    "maximum": ["rwx", "r", "-"],
    "version": ["10.5", "13.0", "x"],
    "glob": ["_w*", "*", "["],
    "count": ["0", "2"],
    **dict.fromkeys(["file", "path", "executable"], FILE_OPERANDS),
}
OPERAND_ALIASES = {"new_segment": "segment", "new_section": "section", "alias": "symbol", "initial": "maximum"}
OUTPUT_FILE_OPTIONS = (
    *("-o ", "-map", "-dependency_info", "--reproduce", "--time-trace=", "--print-symbol-order"),
    *("-dot", "-sdk_imports", "-trace_symbol_layout_file"),
)
OPTION_GROUPS = ["Output", "Inputs", "Symbols", "Content", "Layout", "Layout", "Diagnostics"]


def generate_option(rng):
    spelling = rng.choice(OPTIONS[rng.choice(OPTION_GROUPS)])[0].partition(" | ")[0]

    def choose_operand(match):
        if spelling.startswith(OUTPUT_FILE_OPTIONS):
            return "report"
        return rng.choice(OPERAND_VALUES.get(OPERAND_ALIASES.get(match[1], match[1]), ["x"]))

    return [] if spelling.startswith("-o ") else re.sub("<([^>]*)>", choose_operand, spelling).split(" ")


def test_random_options_produce_a_readable_image_or_an_error(tmp_path, monkeypatch):
    project = Project(tmp_path, "x86_64", version="10.5")
    project.compile("main.c", SOURCE, "-g", "-fcommon")
    other_object = project.compile("other.c", "int other(void) { return 1; }")
    project.create_archive("lib.a", other_object)
    project.link("-dylib", other_object, linker="lld", output_path="lib.dylib")
    project.write_file("names", "_weak_function\n_puts")
    monkeypatch.chdir(tmp_path)
    output_path, outcomes = tmp_path / "a.out", FuzzOutcomes()
    system_options = ["-syslibroot", create_sdk(), "-lSystem"]

    def build_arguments(version, output_kind):
        target_options = ["-arch", "x86_64", "-platform_version", "macos", version, "13.0"]
        return ["main.o", *target_options, *([] if "-preload" in output_kind else system_options), *output_kind]

    for output_kind in ([], ["-dylib"]):
        link_ignoring_warnings(*build_arguments("11.0", output_kind))
    run_count, image_count = get_fuzz_run_count(100), 0
    for seed in range(run_count):
        rng = random.Random(seed)
        options = [argument for _ in range(rng.randint(1, 5)) for argument in generate_option(rng)]
        version = rng.choice(["11.0", "13.0"])
        output_kind = rng.choice([[], [], ["-dylib"], ["-preload", "-dead_strip"]])
        output_path.unlink(missing_ok=True)
        messages = outcomes.try_link(seed, *build_arguments(version, output_kind), *options)
        if not messages and output_path.exists():
            run_objdump(output_path, "--private-headers", "--syms", "--exports-trie", "--indirect-symbols")
            image_count += 1
    assert image_count > 0.2 * run_count
    outcomes.assert_minimum_fractions(link_fraction=0.2, error_fraction=0.2)
