"""Tests link-time optimization. Programs run under the loader, and their symbols are compared with ld64.lld's."""

import os
import random

import pytest

from testkit.project import Project, create_sdk
from testkit.tools import run_probelink
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.lto_programs import (
    FULL,
    MAIN_SOURCE,
    NATIVE,
    THIN,
    compile_two_modules,
    for_each_lto_mode,
    get_link_error,
    link_and_run,
    read_symbol_names,
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


def read_external_definitions(image):
    return read_symbol_names(image, "--extern-only", "--defined-only") - {"__mh_execute_header"}


@for_each_lto_mode
@pytest.mark.parametrize("arch", ["arm64", "x86_64", "armv7", "arm64_32"])
def test_functions_are_inlined_across_modules(tmp_path, arch, lto_flag):
    project = Project(tmp_path / "a földer", arch)
    image = project.link(*compile_two_modules(project, lto_flag), "-dead_strip")
    assert (image.stderr, project.run(image).stdout) == ("", "42")
    assert not read_symbol_names(image) & {"_answer", "_unused"}


@pytest.mark.quick
def test_full_thin_and_native_objects_call_each_other(project):
    objects = [
        project.compile("main.c", MAIN_SOURCE + " int base = 4;", "-O2", THIN),
        project.compile("a.c", "int b(void); int answer(void) { return b() + 1; } int d(void) { return 20; }", FULL),
        project.compile("b.c", "int c(void), d(void); int b(void) { return c() + d(); }"),
        project.compile("c.c", "extern int base; int d(void); int c(void) { return base + d(); }", "-O2", THIN),
    ]
    assert link_and_run(project, *objects) == "45"


def test_symbol_is_preserved_only_in_its_defining_module(project):
    """libLTO warns if a preserved symbol names an available_externally copy or a local symbol."""
    inline_source = "inline int value(void) { return 21; } static int same_name(void) { return 0; }"
    inline_source += " void *table[] = {value, same_name};"
    objects = [
        project.compile("main.c", MAIN_SOURCE + inline_source, "-O2", FULL),
        project.compile("thin.c", "int value(void) { return 21; } int same_name(void) { return 21; }", "-O2", THIN),
        project.compile(
            "native.c", "int value(void), same_name(void); int answer(void) { return value() + same_name(); }"
        ),
    ]
    assert link_and_run(project, *objects, "-fatal_warnings") == "42"


@for_each_lto_mode
def test_bitcode_archive_members_load_like_native_members(project, lto_flag):
    main_object, helper_object = compile_two_modules(project, lto_flag)
    source = 'int puts(const char *); __attribute__((constructor)) static void hi(void) { puts("hi"); }'
    same_name_member_object = project.compile("other/helper.c", source, lto_flag)
    library_archive = project.create_archive("libh.a", helper_object)
    run_llvm_tool("llvm-ar", "q", library_archive, same_name_member_object)
    assert (
        link_and_run(project, main_object, library_archive)
        == link_and_run(project, library_archive, main_object)
        == "42"
    )
    assert (
        link_and_run(project, main_object, "--start-lib", helper_object, same_name_member_object, "--end-lib") == "42"
    )
    assert link_and_run(project, main_object, library_archive, "-all_load") == "hi\n42"
    assert (
        project.link(main_object, library_archive, "-why_load").stdout
        == f"_answer forced load of {library_archive}(helper.o)\n"
    )


@for_each_lto_mode
def test_objc_option_loads_bitcode_with_classes_or_categories(project, lto_flag):
    root_interface = "__attribute__((objc_root_class)) @interface Root @end\n"
    members = [
        project.compile("class.m", root_interface + "@implementation Root @end", lto_flag),
        project.compile("category.m", root_interface + "@implementation Root (Extra) - (void)extra {} @end", lto_flag),
        project.compile("plain.c", "int plain(void) { return 1; }", lto_flag),
    ]
    arguments = ["-dylib", project.create_archive("libm.a", *members), "-undefined", "dynamic_lookup"]
    listing = run_llvm_tool("llvm-nm", project.link(*arguments, "-ObjC")).stdout
    assert "_OBJC_CLASS_$_Root" in listing
    assert "-[Root(Extra) extra]" in listing
    assert "_plain" not in listing
    assert "Root" not in run_llvm_tool("llvm-nm", project.link(*arguments)).stdout


@for_each_lto_mode
def test_bitcode_linker_options_load_libraries(project, lto_flag):
    ir_source = """
        target triple = "x86_64-apple-macosx13.0.0"
        declare i32 @one()
        declare i32 @two()
        define i32 @answer() { %a = call i32 @one() %b = call i32 @two() %c = add i32 %a, %b ret i32 %c }
        !llvm.linker.options = !{!0, !1}
        !0 = !{!"-lone"}
        !1 = !{!"-framework", !"Two"}
    """
    project.create_archive("libone.a", project.compile("one.c", "int one(void) { return 1; }", lto_flag))
    (project.directory / "Two.framework").mkdir()
    project.create_archive("Two.framework/Two", project.compile("two.c", "int two(void) { return 2; }"))
    objects = project.compile("main.c", MAIN_SOURCE), project.compile("autolink.ll", ir_source, lto_flag)
    image = project.link(*objects, "-L.", "-F.")
    assert project.run(image).stdout == "3"
    source = 'asm(".linker_option \\"-lone\\""); int one(void); int answer(void) { return one(); }'
    assert link_and_run(project, objects[0], project.compile("assembly.c", source, lto_flag), "-L.") == "1"


@pytest.mark.parametrize("object_lto_flag", [FULL, THIN, NATIVE])
@pytest.mark.parametrize("member_lto_flag", [FULL, THIN, NATIVE])
def test_definitions_prevail_across_lto_modes(project, object_lto_flag, member_lto_flag):
    object_source = """
        __attribute__((weak)) int weak_value(void) { return 1; }
        __attribute__((weak)) int overridden(void) { return 10; }
        char table[1], after[64];
        int from_member(void);
        int answer(void) { return weak_value() + overridden() + from_member(); }
    """
    member_source = """
        __attribute__((weak)) int weak_value(void) { return 2; }
        int overridden(void) { return 20; }
        char table[4096]; extern char after[64];
        int from_member(void) {
            for (int i = 0; i < 4096; i++) ((volatile char *)table)[i] = 7;
            return 100 * weak_value() + ((volatile char *)after)[0];
        }
    """
    archive = project.create_archive(
        "lib.a", project.compile("two.c", member_source, "-O2", "-fcommon", member_lto_flag)
    )
    objects = (
        archive,
        project.compile("one.c", object_source, "-O2", "-fcommon", object_lto_flag),
        project.compile("main.c", MAIN_SOURCE),
    )
    # The object's weak definition is loaded first, but one in machine code prevails over one in bitcode.
    member_prevails = member_lto_flag == NATIVE != object_lto_flag
    assert link_and_run(project, *objects) == ("222" if member_prevails else "121")


@for_each_lto_mode
def test_weak_definition_precedence_holds_without_common_symbols(project, lto_flag):
    weak_template = "__attribute__((weak)) int weak_value(void) {{ return {}; }}"
    member_object = project.compile(
        "two.c", weak_template.format(2) + "int from_member(void) { return 10 * weak_value(); }", "-O2", lto_flag
    )
    caller_source = weak_template.format(1) + "int from_member(void); int answer(void) { return from_member(); }"
    caller_object = project.compile("one.c", caller_source, "-O2", lto_flag)
    archive = project.create_archive("lib.a", member_object)
    assert link_and_run(project, archive, caller_object, project.compile("main.c", MAIN_SOURCE)) == "10"


@for_each_lto_mode
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-export_dynamic"],
        ["-u", "_first"],
        ["-dylib"],
        ["-dylib", "-exported_symbol", "_f*", "-exported_symbol", "_comm*"],
        ["-dylib", "-unexported_symbol", "_second"],
    ],
    ids=" ".join,
)
def test_exports_match_lld(project, lto_flag, flags):
    source = """
        extern "C" {
        __attribute__((visibility("hidden"))) int hidden(void) { return 3; }
        int first(int x) { return shared(x); }
        int second(void) { return 2; }
        }
    """
    inline_source = "inline __attribute__((noinline)) int shared(int x) { return x * x; }"
    main_source = "int main(int c, char **) { return shared(c); }"
    objects = [
        project.compile(name, inline_source + body, "-O2", lto_flag)
        for name, body in (("a.cpp", source), ("main.cpp", main_source))
    ]
    objects.append(project.compile("common.c", "int common;", "-fcommon", lto_flag))
    expected = read_external_definitions(project.link(*objects, *flags, linker="lld"))
    assert read_external_definitions(project.link(*objects, *flags)) == expected


@for_each_lto_mode
def test_load_hidden_hides_bitcode_symbols(project, lto_flag):
    main_object, helper_object = compile_two_modules(project, lto_flag)
    archive = project.create_archive("libh.a", helper_object)
    assert read_external_definitions(project.link("-dylib", main_object, "-load_hidden", archive)) == {"_main"}


@for_each_lto_mode
def test_references_removed_by_optimization_need_no_definition(project, lto_flag):
    source = "int missing(void), getpid(void); int unused(void) { return missing() + getpid(); } int main(void) {}"
    image = project.link(project.compile("main.c", source, "-O2", lto_flag))
    assert not read_symbol_names(image) & {"_missing", "_getpid"}


@for_each_lto_mode
@pytest.mark.parametrize("member_lto_flag", [FULL, THIN, NATIVE])
def test_runtime_call_from_code_generation_loads_an_archive_member(project, lto_flag, member_lto_flag):
    """The first LTO run removes `bias`, because the only reference is in an archive member that is not yet loaded."""
    source = """
        volatile unsigned __int128 big = 84, small = 2;
        int bias(void) { return 1000; }
        int answer(void) { return big / small; }
    """
    divide_source = """
        int bias(void);
        unsigned __int128 __udivti3(unsigned __int128 a, unsigned __int128 b) { return (long)a / (long)b + bias(); }
    """
    runtime_archive = project.create_archive(
        "librt.a", project.compile("divide.c", divide_source, "-O2", member_lto_flag)
    )
    assert (
        link_and_run(project, project.compile("main.c", MAIN_SOURCE + source, "-O2", lto_flag), runtime_archive)
        == "1042"
    )


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
@pytest.mark.parametrize(
    ("lto_flag", "icf_level"), [(FULL, "all"), (THIN, "all"), (THIN, "none"), (NATIVE, "all"), (NATIVE, "none")]
)
def test_exceptions_cross_a_dylib_boundary(tmp_path, arch, lto_flag, icf_level):
    project = Project(tmp_path, arch)
    declarations = """
        extern "C" int printf(const char *, ...);
        struct Failure { int code; };
        struct Other { int code; };
        struct Guard { int id; ~Guard() { printf("~%d ", id); } };
        inline int &calls() { static int count; return count; }
        void fail(int), fail_too(int); int call(void (*)(int));
    """
    library_source = """
        void fail(int code) { Guard guard{1}; calls()++; throw Failure{code}; }
        void fail_too(int code) { Guard guard{1}; calls()++; throw Failure{code}; }
        int call(void (*back)(int)) { try { back(5); } catch (Other &other) { return other.code; } return 0; }
    """
    main_source = """
        template <class T> __attribute__((noinline)) int call_and_catch(void (*f)(int)) {
            try { Guard guard{2}; f(7); } catch (T &error) { return error.code; } catch (...) { return -1; }
            return 0;
        }
        int main() {
            int right = call_and_catch<Failure>(fail), wrong = call_and_catch<Other>(fail_too);
            printf("%d %d %d %d", right, wrong, call([](int code) { throw Other{code}; }), calls());
        }
    """
    shared_options = [project.get_libcxx(), f"--icf={icf_level}", "-dead_strip"]
    objects = [
        project.compile(name, declarations + source, "-O2", lto_flag)
        for name, source in (("l.cpp", library_source), ("m.cpp", main_source))
    ]
    dylib = project.link(
        "-dylib", objects[0], "-install_name", "@loader_path/l.dylib", *shared_options, output_path="l.dylib"
    )
    assert project.run(project.link(objects[1], dylib, *shared_options)).stdout == "~1 ~2 ~1 ~2 7 -1 5 2"


@for_each_lto_mode
def test_dtrace_sites_in_bitcode_are_rewritten(project, lto_flag):
    project.write_file("shop.d", "provider shop { probe sold(int); };")
    run_probelink("dtrace", "header", "shop.d", "-o", "shop.h", cwd=project.directory)
    source = '#include "shop.h"\nint answer(void) { SHOP_SOLD(1); return 42 + SHOP_SOLD_ENABLED(); }'
    main_object = project.compile("main.c", MAIN_SOURCE, "-O2", lto_flag)
    image = project.link(main_object, project.compile("s.c", source, "-O2", lto_flag), "-dead_strip")
    assert project.run(image).stdout == "42"
    listing = run_probelink("dtrace", "list", image).stdout
    assert all(name in listing for name in ("shop", "sold"))
    assert not [name for name in read_symbol_names(image) if "dtrace" in name]


@for_each_lto_mode
@pytest.mark.parametrize("flags", [["-object_path_lto", "saved"], ["-save-temps"]], ids=lambda flags: flags[0])
def test_dsymutil_reads_lto_objects_from_the_debug_map(project, lto_flag, flags):
    image = project.link(*compile_two_modules(project, lto_flag, "-g"), "-export_dynamic", *flags)
    assert run_llvm_tool("dsymutil", image).stderr == ""
    for name, source in (("main", "main.c"), ("unused", "helper.c")):
        assert source in run_llvm_tool("llvm-dwarfdump", f"--name={name}", f"{image.output_path}.dSYM").stdout
    if "saved" in flags:
        assert (project.directory / "saved").is_dir() == (lto_flag == THIN)
    else:
        bitcode_path = "a.out.lto.opt.bc" if lto_flag == FULL else "a.out.thinlto.bcs/0.4.opt.bc"
        assert "define" in run_llvm_tool("llvm-dis", project.directory / bitcode_path, "-o", "-").stdout


def test_thinlto_cache_is_reused_and_pruned(project):
    objects, cache_directory = compile_two_modules(project, THIN), project.directory / "cache"

    def link_with_cache(*flags):
        """Return the output's bytes and the inode number of each cache entry."""
        image = project.link(*objects, "-cache_path_lto", cache_directory, *flags)
        return image.output_path.read_bytes(), {
            path: path.stat().st_ino for path in cache_directory.rglob("llvmcache-*")
        }

    first_output, first_entries = link_with_cache()
    assert len(first_entries) == 2
    assert link_with_cache() == (first_output, first_entries)
    assert len(link_with_cache("-mllvm", "-import-instr-limit=0")[1]) == 4
    stale_entry = cache_directory / "llvmcache-stale"
    stale_entry.write_text("old")
    os.utime(stale_entry, (1e9, 1e9))
    assert stale_entry in link_with_cache("-prune_interval_lto", "-1", "-prune_after_lto", "60")[1]
    assert stale_entry in link_with_cache("--thinlto-cache-policy=prune_interval=0s:prune_after=0s")[1]
    prune_options = "-prune_interval_lto", "0", "-prune_after_lto", "60", "-max_relative_cache_size_lto", "50"
    assert stale_entry not in link_with_cache(*prune_options)[1]
    error_message = get_link_error(
        project, *objects, "-cache_path_lto", cache_directory, "--thinlto-cache-policy=size=1"
    )
    assert "'size=1' is not valid" in error_message


@for_each_lto_mode
def test_code_generation_options_are_passed_to_llvm(project, lto_flag):
    def link_and_disassemble(*arguments):
        return run_llvm_tool("llvm-objdump", "-d", project.link(*arguments)).stdout

    objects = compile_two_modules(project, lto_flag)
    unoptimized_lines = link_and_disassemble(*objects, "--lto-O0").splitlines()
    assert "callq" in next(line for line in unoptimized_lines if "<_answer>" in line and "\t" in line)
    ir_source = """
        target triple = "x86_64-apple-macosx13.0.0"
        define <4 x float> @add(<4 x float> %a, <4 x float> %b) { %c = fadd <4 x float> %a, %b ret <4 x float> %c }
    """
    vector_arguments = "-dylib", project.compile("vector.ll", ir_source, lto_flag)
    assert "vaddps" not in link_and_disassemble(*vector_arguments)
    haswell_code = link_and_disassemble(
        *vector_arguments, "-mcpu", "haswell", "--disable_verify", "--no-pgo-warn-mismatch"
    )
    assert "vaddps" in haswell_code
    assert "IR Dump After InstCombinePass" in project.link(*objects, "-mllvm", "-print-after=instcombine").stderr
    assert "Unknown command line argument '-no-such'" in get_link_error(project, *objects, "-mllvm", "-no-such")


@for_each_lto_mode
def test_context_sensitive_instrumentation_adds_counters(project, lto_flag):
    flags = (
        "--cs-profile-generate",
        "--cs-profile-path=cs.profraw",
        project.compile("rt.c", "int __llvm_profile_runtime;"),
    )
    image = project.link(*compile_two_modules(project, lto_flag), *flags)
    assert "__llvm_prf_cnts" in run_llvm_tool("llvm-objdump", "-h", image).stdout


def test_output_is_independent_of_job_count_and_kernel_compilation(project, uncompiled):
    objects = compile_two_modules(project, THIN)
    expected = project.link(*objects, "--thinlto-jobs=all").output_path.read_bytes()
    assert project.link(*objects, "--thinlto-jobs=1", source=uncompiled).output_path.read_bytes() == expected


def test_native_link_imports_no_lto_module(project):
    def list_imports(lto_flag):
        return project.link(*compile_two_modules(project, lto_flag), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr

    lto_package, native_imports = "probelink.linker.load.lto", list_imports(NATIVE)
    assert "probelink.linker.pipeline" in native_imports
    assert lto_package not in native_imports
    assert lto_package in list_imports(FULL)


@for_each_lto_mode
def test_errors_name_the_bitcode_file(project, lto_flag):
    main_object, helper_object = compile_two_modules(project, lto_flag)
    duplicate_object = project.compile("duplicate.c", "int answer(void) { return 0; }", lto_flag)
    duplicate_error = get_link_error(project, main_object, helper_object, duplicate_object)
    assert f"_answer\n>>> defined in {helper_object}\n>>> defined in {duplicate_object}" in duplicate_error
    assert f"undefined symbol: _answer\n>>> referenced by {main_object}: " in get_link_error(project, main_object)
    arm64_bitcode_object = Project(project.directory / "arm", "arm64").compile("helper.c", "int answer;", lto_flag)
    architecture_error = get_link_error(project, main_object, arm64_bitcode_object)
    assert (
        f"{arm64_bitcode_object}: bitcode triple 'arm64-apple-macosx13.0.0' is incompatible with the target x86_64"
        in architecture_error
    )
    invalid_assembly_object = project.compile("asm.c", 'int answer(void) { asm("nonsense"); return 0; }', lto_flag)
    assembly_error = get_link_error(project, main_object, invalid_assembly_object)
    assert f"{invalid_assembly_object}: link-time optimization failed: " in assembly_error
    assert "invalid instruction mnemonic" in assembly_error
    duplicate_object.write_bytes(duplicate_object.read_bytes()[:200])
    (error_line,) = get_link_error(project, main_object, duplicate_object).splitlines()
    assert f"{duplicate_object}: the bitcode is malformed" in error_line
    # Without an index, only the contents of a member show whether it is needed.
    lazy_error = get_link_error(project, main_object, helper_object, "--start-lib", duplicate_object, "--end-lib")
    assert lazy_error.splitlines() == [error_line]


@for_each_lto_mode
def test_corrupt_bitcode_links_or_raises_a_link_error(project, lto_flag):
    """A crash or a fatal error in LLVM must become a ProbelinkError in the calling process."""
    main_object, helper_object = compile_two_modules(project, lto_flag)
    arguments = ["-arch", "x86_64", "-platform_version", "macos", "13", "13", "-syslibroot", create_sdk(), "-lSystem"]
    arguments += [main_object, helper_object, "-o", project.directory / "out"]
    link_ignoring_warnings(*arguments)
    original_bytes, outcomes = helper_object.read_bytes(), FuzzOutcomes()
    for seed in range(get_fuzz_run_count(12)):
        rng, contents = random.Random(seed), bytearray(original_bytes)
        for _ in range(rng.randint(1, 4)):
            contents[rng.randrange(24, len(contents))] = rng.randrange(256)
        helper_object.write_bytes(contents)
        for message in outcomes.try_link(seed, *arguments):
            assert "\n" not in message or "symbol" in message, f"seed {seed}"
            # An error from the optimizer, or one for a corrupted symbol name, does not name the input.
            is_indirect_error = message.startswith(("link-time optimization failed", "undefined symbol"))
            assert helper_object.name in message or is_indirect_error, f"seed {seed}"
    # The bitstream format is so dense that few mutated files link, so only the unmodified file must link.
    outcomes.assert_minimum_fractions(link_fraction=0, error_fraction=0.5)


@for_each_lto_mode
def test_relocatable_link_compiles_bitcode(project, lto_flag):
    main_object, helper_object = compile_two_modules(project, lto_flag, "-fvisibility=hidden")
    merged_object = project.link("-r", "-keep_private_externs", helper_object, output_path="merged.o")
    assert read_symbol_names(merged_object, "--extern-only") == {"_answer", "_unused"}
    assert link_and_run(project, main_object, merged_object) == "42"


def test_dependency_info_lists_bitcode_and_the_map_lists_lto_objects(project):
    objects = compile_two_modules(project, THIN)
    project.link(*objects, "-dependency_info", "deps", "-map", "map", "-object_path_lto", "saved")
    dependencies = (project.directory / "deps").read_bytes()
    assert os.fsencode(objects[1]) in dependencies
    assert b"lto.o" not in dependencies
    assert "saved/1.x86_64.lto.o" in (project.directory / "map").read_text()
