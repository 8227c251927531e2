"""Links real workloads with each option that changes the output. `python -m testkit.option_matrix [WORKLOAD...]`

An image must pass `probelink check`, and must still work if it is a program that the test loader can run. A link may
fail only if the reference linker also fails: Apple's ld64, or ld64.lld for an option that only it has.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import probelink
from probelink.check import check_paths
from testkit import loader, tools, workloads
from testkit.image_checks import link_unchecked
from testkit.project import find_reference_linker


def split_cases(text):
    return [case.strip() for case in text.strip().removesuffix(";").split(";")]


# In a case, {symbol} is an external symbol of the workload, {list} a file that names it, and {empty} an empty file.
RUNNABLE_CASES = split_cases("""
    -dead_strip; -dead_strip_dylibs; -no_implicit_dylibs; -ignore_auto_link; -search_dylibs_first; -ObjC;
    -fixup_chains; -no_fixup_chains; -bind_at_load; -init_offsets; -pie; -data_const; -no_data_const; -S; -x; -s;
    -reproducible; -no_uuid; -random_uuid; -adhoc_codesign; -export_dynamic; -no_exported_symbols; --icf=all;
    --icf=safe; --icf=safe_thunks; -no_deduplicate; --no-deduplicate-strings; --tail-merge-strings;
    --separate-cstring-literal-sections; -ignore_optimization_hints; -no_dtrace_dof; -no_branch_islands;
    -objc_stubs_fast; -objc_stubs_small; -objc_category_merging; -no_objc_relative_method_lists; -no_compact_unwind;
    -keep_dwarf_unwind; -no_keep_dwarf_unwind; -no_function_starts; -no_data_in_code_info; -no_zero_fill_sections;
    -merge_zero_fill_sections; -headerpad_max_install_names; -no_source_version; -application_extension;
    -encryptable; -no_encryption; -allow_dead_duplicates; -flat_namespace; --bp-compression-sort=both;
    --icf=all --keep-icf-stabs;
    -dead_strip --icf=all --tail-merge-strings -objc_relative_method_lists -objc_category_merging;
    -undefined dynamic_lookup; -U {symbol}; -u {symbol}; -alias {symbol} _matrix_alias;
    -exported_symbol {symbol} -dead_strip; -exported_symbols_list {list}; -unexported_symbol _*e*;
    -unexported_symbols_list {list}; -non_global_symbols_strip_list {list}; -non_global_symbols_no_strip_list {list};
    -force_symbol_weak {symbol}; -force_symbol_not_weak *; -weak_reference_mismatches weak;
    -force_symbols_weak_list {list}; -force_symbols_not_weak_list {list}; -alias_list {empty}; -order_file {list};
    -section_order __TEXT __cstring:__text; -warn_weak_exports --check-category-conflicts;
    -sectcreate __DATA __matrix {list}; -add_empty_section __MATRIX __empty;
    -rename_section __TEXT __cstring __STRINGS __cstring; -rename_segment __DATA __VARIABLES;
    -sectalign __TEXT __text 0x4000; -segprot __DATA rw rw; -segalign 0x10000; -max_default_common_align 0x10;
    -headerpad 0x8000; -rpath @loader_path/lib; -source_version 1.2.3.4.5; -add_ast_path {empty}; -oso_prefix .;
    -final_output renamed; -commons use_dylibs -warn_commons;
    -no_huge; -deduplicate -keep_duplicate {symbol} -keep_duplicates_list {list}; -i_matrix_alias:{symbol};
    -poison_symbol _absent -poison_symbols_list {empty} -duplicate_symbols warning -unaligned_pointers warning;
    -const_selrefs; -move_to_ro_segment __MOVED {list} -move_to_rw_segment __VARIABLES {list} -dirty_data_list {list};
    -page_align_data_atoms -seg_page_size __DATA 0x10000 -no_shared_cache_eligible;
""")
# These change the kind of the image, its addresses, or what the loader requires, so the result is only checked.
UNRUNNABLE_CASES = split_cases("""
    -r; -dylib; -bundle; -all_load; -no_pie; -no_adhoc_codesign; -allow_stack_execute; -no_inits; -no_weak_imports;
    -r -keep_private_externs -d; -r -x -S; -dylib -interposable; -dylib -interposable_list {list};
    -dylib -install_name @rpath/libm.dylib -current_version 2.1 -compatibility_version 2 -mark_dead_strippable_dylib;
    -dylib -umbrella Matrix -allowable_client Client; -dyld_env DYLD_FRAMEWORK_PATH=@executable_path;
    -stack_size 0x1000000; -pagezero_size 0x200000000; -read_only_relocs suppress; -no_weak_exports;
    -segment_order __TEXT:__DATA:__DATA_CONST; -no_fixup_chains -no_pie -image_base 0x200000000;
    -no_fixup_chains -segaddr __DATA 0x140000000;
""")
CASES = RUNNABLE_CASES + UNRUNNABLE_CASES
# The rule of `probelink check` that a case asks to violate.
REQUESTED_VIOLATIONS = {"-no_uuid": "uuid", "-no_adhoc_codesign": "signature-missing"}
# For each program, its arguments and its expected output.
PROGRAM_RUNS = {
    "lua": (
        ["-e", "print(select(2, pcall(error, ('%5.1f'):format(2^0.5))), table.concat({1, 2}, 'x'))"],
        "  1.4\t1x2\n",
    ),
    "sqlite": (["select upper('ab') || printf('%d', 6 * 7)"], "AB42\n"),
}
# The two largest workloads add minutes, and no kind of input.
DEFAULT_WORKLOADS = [name for name in workloads.RECIPES if name not in ("llvm23", "mlir-opt")]


class OptionMatrix:
    """Runs cases on the workload `name`, with their files in `output_directory`."""

    def __init__(self, name, output_directory):
        self.workload_directory, self.output_path = workloads.build_workload(name), output_directory / "output"
        self.program_run = PROGRAM_RUNS.get(name.removesuffix("-arm64").removesuffix("-x86_64"))
        self.link([])
        symbols = tools.run(tools.get_llvm_tool("llvm-nm"), "-gUj", self.output_path).stdout.split()
        symbol = symbols[len(symbols) // 2]
        self.operands = {"symbol": symbol, "list": output_directory / "list", "empty": output_directory / "empty"}
        self.operands["list"].write_text(f"{symbol}\n")
        self.operands["empty"].touch()

    def link(self, options):
        with contextlib.chdir(self.workload_directory):
            link_unchecked("@link.rsp", *options, "-o", self.output_path, on_warning=lambda _: None)

    def is_refused_by_reference(self, options):
        is_lld_option = any(option.startswith("--") for option in options)
        command = [find_reference_linker("lld" if is_lld_option else "ld64"), "@link.rsp", *options]
        return tools.run(*command, "-o", self.output_path, cwd=self.workload_directory, check=False).returncode != 0

    def list_failures(self, case, *, run_program=True):
        """Return a message for each way in which the link with the options `case` is wrong."""
        options = [option.format(**self.operands) for option in case.split()]
        try:
            self.link(options)
        except probelink.ProbelinkError as error:
            return [] if self.is_refused_by_reference(options) else [f"only probelink refuses it: {error.args[0]}"]
        errors = [] if "-r" in options else check_paths(self.output_path).errors
        failures = [
            f"{error.rule}: {error.message}" for error in errors if error.rule != REQUESTED_VIOLATIONS.get(case)
        ]
        if run_program and self.program_run and case in RUNNABLE_CASES:
            arguments, expected_output = self.program_run
            result = loader.run(self.output_path, *arguments, check=False)
            if result.stdout != expected_output:
                failures.append(f"expected the output {expected_output!r}, got {result.stdout + result.stderr!r}")
        return failures


def main(names):
    failure_count = 0
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            matrix = OptionMatrix(name, Path(directory))
            for case in CASES:
                for failure in matrix.list_failures(case):
                    print(f"{name} {case}: {failure}", flush=True)
                    failure_count += 1
    print(f"{len(names)} workloads, {len(CASES)} cases each, {failure_count} failures")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or DEFAULT_WORKLOADS))
