"""Tests Objective-C and Swift metadata by decoding it and comparing it with the reference linkers' output.

No Objective-C runtime is available to execute it.
"""

import random
import re

import pytest

from testkit import structure, workloads
from testkit.objc_metadata import RELATIVE_METHOD_LIST_FLAG, RELATIVE_METHOD_SIZE, ObjcMetadata
from testkit.project import Project, find_reference_linker
from testkit.tools import run, run_probelink
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool, run_objdump

DYLIB_OPTIONS = "-dylib", "-undefined", "dynamic_lookup", "-install_name", "lib.dylib"
INTERFACES = """
    __attribute__((objc_root_class)) @interface Root
    + (id)make; - (int)size; - (int)color;
    @end
    @interface Shape : Root @end
    @protocol Round - (int)radius; @end
    @protocol Flat @end
"""
SHAPE_SOURCE = """
    @implementation Shape
    + (id)make { return @"shape"; }
    - (int)size { return 1; }
    - (int)unsent { return 2; }
    @end
    int measure(void) { return [[Root make] size] + [[Shape make] size] + (@selector(size) != @selector(color)); }
    id wide(void) { return @"größe"; }
"""
CATEGORY_TEMPLATE = """
    @interface {class_name} ({name}) <{protocol}>
    @property(readonly) int of{name};
    @property(class, readonly) int all{name};
    @end
    @implementation {class_name} ({name})
    - (int)of{name} {{ return [[Root make] size] + (@selector(size) != 0); }}
    + (int)all{name} {{ return (long)@"shape" + (long)@"{name}"; }}
    - (int)radius {{ return 3; }}
    {extra_source}
    @end
"""


def compile_category(project, class_name, name, *flags, protocol="Round", extra_source=""):
    source = INTERFACES + CATEGORY_TEMPLATE.format(
        class_name=class_name, name=name, protocol=protocol, extra_source=extra_source
    )
    return project.compile(f"{class_name}+{name}.m", source, "-w", *flags)


def compile_library(project, *flags):
    return [
        project.compile("shape.m", INTERFACES + SHAPE_SOURCE, *flags),
        compile_category(project, "Shape", "A", *flags),
        compile_category(project, "Root", "B", *flags),
        compile_category(project, "Shape", "C", *flags, protocol="Flat", extra_source="- (int)size { return 4; }"),
        compile_category(project, "Root", "D", *flags, protocol="Flat"),
    ]


def dump_metadata(image):
    """Return the distinct lines of `llvm-objdump --objc-meta-data` for `image`, sorted and without addresses."""
    listing = run_objdump(image, "--objc-meta-data")
    return sorted(
        {re.sub(r"\(?0x[0-9a-f]+\)?|\b[0-9a-f]{8,16}\b", "", line).strip() for line in listing.splitlines()[1:]}
    )


@pytest.mark.parametrize("arch", ["arm64", "x86_64", "arm64_32", "armv7"])
@pytest.mark.parametrize("flags", [[], ["-dead_strip", "-objc_category_merging"]], ids=["plain", "merged"])
def test_decoded_metadata_matches_ld64(tmp_path, arch, flags):
    project = Project(tmp_path, arch)
    objects = compile_library(project)
    actual = ObjcMetadata(project.link(*DYLIB_OPTIONS, *objects, *flags, "-objc_relative_method_lists"))
    expected = ObjcMetadata(
        project.link(*DYLIB_OPTIONS, *objects, "-no_objc_category_merging", linker="ld64", output_path="ld64")
    )
    assert actual.read_classes() == expected.read_classes()
    assert actual.read_classes()["-_OBJC_CLASS_$_Shape"].methods["radius"].implementation == "-[Shape(C) radius]"
    assert actual.method_list_formats == {("__objc_methlist", RELATIVE_METHOD_LIST_FLAG | RELATIVE_METHOD_SIZE)}
    assert actual.read_category_names() == (["A|C", "B|D"] if flags else ["A", "B", "C", "D"])
    assert (
        actual.read_class_references()
        == expected.read_class_references()
        == ["_OBJC_CLASS_$_Root", "_OBJC_CLASS_$_Shape"]
    )
    assert actual.read_cfstrings() == expected.read_cfstrings()
    assert actual.read_selector_references() == sorted(set(actual.read_selector_references()))


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_objdump_metadata_listing_matches_lld(tmp_path, arch):
    project = Project(tmp_path, arch)
    arguments = *DYLIB_OPTIONS, *compile_library(project), "-no_fixup_chains"
    actual, expected = project.link(*arguments), project.link(*arguments, linker="lld", output_path="lld")
    assert "imp   -[Shape(C) size]" in dump_metadata(actual)
    assert dump_metadata(actual) == dump_metadata(expected)


@pytest.mark.quick
def test_image_structure_matches_lld(tmp_path):
    project = Project(tmp_path)
    arguments = *DYLIB_OPTIONS, *compile_library(project), *structure.LLD_OPTIONS
    assert structure.diff(project.link(*arguments), project.link(*arguments, linker="lld", output_path="lld")) == []


@pytest.mark.parametrize(
    ("platform", "version", "is_relative"),
    [("macos", "10.15", False), ("macos", "11.0", True), ("ios", "13.7", False), ("ios", "14.0", True)],
)
def test_relative_method_lists_default_matches_lld(tmp_path, platform, version, is_relative):
    project = Project(tmp_path, "x86_64" if platform == "macos" else "arm64", platform, version)
    shape_object = project.compile("shape.m", INTERFACES + SHAPE_SOURCE)
    for linker in ("probelink", "lld"):
        metadata = ObjcMetadata(project.link(*DYLIB_OPTIONS, shape_object, linker=linker))
        assert bool(metadata.get_section_range("__objc_methlist")) == is_relative


def test_ineligible_method_list_stays_absolute(tmp_path):
    project = Project(tmp_path)
    assembly = project.compile("shape.m", INTERFACES + SHAPE_SOURCE, "-S").read_text()
    object_with_import = project.compile("imported.s", assembly.replace('.quad\t"-[Shape unsent]"', ".quad _elsewhere"))
    actual = ObjcMetadata(project.link(*DYLIB_OPTIONS, object_with_import))
    assert actual.read_classes()["-_OBJC_CLASS_$_Shape"].methods["unsent"].implementation == "_elsewhere"
    assert actual.method_list_formats == {
        ("__objc_const", 24),
        ("__objc_methlist", RELATIVE_METHOD_LIST_FLAG | RELATIVE_METHOD_SIZE),
    }
    unsplit_object = project.compile("unsplit.s", assembly.replace(".subsections_via_symbols", ""))
    actual = ObjcMetadata(project.link(*DYLIB_OPTIONS, unsplit_object))
    split_object = project.compile("split.s", assembly)
    assert actual.read_classes() == ObjcMetadata(project.link(*DYLIB_OPTIONS, split_object)).read_classes()
    assert actual.method_list_formats == {("__objc_const", 24)}


@pytest.mark.parametrize("stub_option", ["-objc_stubs_fast", "-objc_stubs_small"])
def test_selector_stubs_reuse_existing_selector_references(tmp_path, stub_option):
    """`objc_msgSend` returns the address of the selector that the stub loaded."""
    project = Project(tmp_path)
    main_source = """
        int printf(const char *, ...);
        SEL ping(id) __asm__("_objc_msgSend$ping");
        int main(void) { printf("%s %d", (char *)ping(0), ping(0) == @selector(ping)); }
    """
    objects = [
        project.compile("main.m", main_source, "-w"),
        project.compile("send.c", "void *objc_msgSend(void *self, void *selector) { return selector; }", "-w"),
    ]
    image = project.link(*objects, stub_option, "--no-deduplicate-strings")
    assert project.run(image).stdout == "ping 1"
    assert ObjcMetadata(image).read_selector_references() == ["ping"]


def test_equal_cfstrings_are_deduplicated(tmp_path):
    project = Project(tmp_path, "x86_64")
    main_source = """
        int printf(const char *, ...);
        id same(void), other(void);
        int main(void) { id local = @"text"; printf("%d%d", local == same(), local == other()); }
    """
    other_source = 'id same(void) { return @"text"; } id other(void) { return @"next"; }'
    objects = [project.compile("main.m", main_source), project.compile("others.m", other_source)]
    objects.append(project.compile("class.c", "int __CFConstantStringClassReference[1];"))
    assert project.run(project.link(*objects)).stdout == "10"
    assert project.run(project.link(*objects, "--no-deduplicate-strings")).stdout == "00"


def test_category_merging_preserves_override_order_around_load(tmp_path, uncompiled):
    project = Project(tmp_path)
    size_method_source = "- (int)size { return 0; }"
    extra_sources = {"A": size_method_source, "B": "", "L": size_method_source + "+ (void)load {}", "C": "", "D": ""}
    arguments = (
        *DYLIB_OPTIONS,
        *(
            compile_category(project, "Root", name, extra_source=extra_source)
            for name, extra_source in extra_sources.items()
        ),
    )
    image = project.link(*arguments, "-objc_category_merging")
    merged_metadata, unmerged_metadata = (
        ObjcMetadata(image),
        ObjcMetadata(project.link(*arguments, output_path="apart")),
    )
    assert merged_metadata.read_category_names() == ["A|B", "L", "C|D"]
    assert (
        merged_metadata.read_section_pointers("__objc_nlcatlist")
        == merged_metadata.read_section_pointers("__objc_catlist")[1:2]
    )
    assert merged_metadata.read_classes() == unmerged_metadata.read_classes()
    assert not [name for name in merged_metadata.symbol_names.values() if name.endswith(("Root_$_A", "Root_$_D"))]
    classic_image = project.link(*arguments, "-objc_category_merging", "-no_fixup_chains", output_path="classic")
    assert "name  A|B" in dump_metadata(classic_image)
    expected = image.output_path.read_bytes()
    assert project.link(*arguments, "-objc_category_merging", source=uncompiled).output_path.read_bytes() == expected


def test_category_conflicts_match_lld(tmp_path):
    project = Project(tmp_path)
    load_categories = [compile_category(project, "Root", name, extra_source="+ (void)load {}") for name in "EF"]
    arguments = *DYLIB_OPTIONS, *compile_library(project), *load_categories

    def find_conflicts(linker):
        warnings = project.link(*arguments, "--check-category-conflicts", linker=linker).stderr
        return sorted(
            re.findall(r"method '(.*)' has.*\n>>> defined in (\w+ \w+).*\n>>> defined in (\w+ \w+)", warnings)
        )

    assert ("-size", "category C", "class Shape") in find_conflicts("probelink")
    assert find_conflicts("probelink") == [conflict for conflict in find_conflicts("lld") if conflict[0] != "+load"]
    assert project.link(*arguments).stderr == ""


def assemble_image_infos(project, *flag_values, extra_source=""):
    source = ".section __DATA,__objc_imageinfo,regular,no_dead_strip\n.long 0, {}\n" + extra_source
    return [
        project.compile(f"info{index}.s", source.format(flag_value)) for index, flag_value in enumerate(flag_values)
    ]


@pytest.mark.parametrize(
    "input_flags",
    [(0x40, 0x40), (0x40, 0), (0x60, 0x60), (0x50, 0x50), (0x50, 0x40), (0x40, 0x5090740), (0x6000740, 0x5090740)],
)
def test_image_info_flags_match_ld64(tmp_path, input_flags):
    """ld64.lld preserves only the Swift ABI version and, if every object sets it, the class properties flag."""
    project = Project(tmp_path)
    arguments = *DYLIB_OPTIONS, *assemble_image_infos(project, *input_flags)
    actual, ld64_flags, lld_flags = (
        ObjcMetadata(project.link(*arguments, linker=linker)).read_image_info_flags()
        for linker in ("probelink", "ld64", "lld")
    )
    assert actual == ld64_flags
    assert lld_flags == actual & (0xFF00 | min(value & 0x40 for value in input_flags))


def test_mismatched_image_info_is_rejected_or_cleared(tmp_path):
    project = Project(tmp_path)
    result = project.link(*DYLIB_OPTIONS, *assemble_image_infos(project, 0x740, 0x640), check=False)
    assert "different Swift ABI" in result.stderr
    old_category_assembly = ".section __DATA,__objc_catlist,regular,no_dead_strip\n.p2align 3\n.quad _category"
    objects = assemble_image_infos(project, 0x40, 0, extra_source=old_category_assembly)
    assert ObjcMetadata(project.link(*DYLIB_OPTIONS, *objects)).read_image_info_flags() == 0


SWIFT_ASSEMBLY = """
    .text
    .p2align 2
    _accessor: ret
    _unused: ret
    .section __TEXT,__const
    .p2align 2
    _descriptor: .long _accessor - .
    .long _protocol@GOT - .
    .section __TEXT,__swift5_types,regular,no_dead_strip
    .p2align 2
    l_type: .long _descriptor - .
    .section __TEXT,__swift5_fieldmd,regular,live_support
    .p2align 2
    _fields: .long _descriptor - .
    _unused_fields: .long _unused - .
    .subsections_via_symbols
"""


def test_swift_metadata_is_loaded_and_retained_as_by_lld(tmp_path):
    project = Project(tmp_path)
    hooks_object = project.compile("hooks.s", ".section __DATA,__swift_hooks\n.globl _hooks\n_hooks: .quad 0")
    archive = project.create_archive("libswifty.a", project.compile("types.s", SWIFT_ASSEMBLY), hooks_object)
    arguments = (
        *DYLIB_OPTIONS,
        archive,
        "-ObjC",
        "-dead_strip",
        "-add_ast_path",
        "Module.swiftmodule",
        *structure.LLD_OPTIONS,
    )
    actual = project.link(*arguments)
    listing = run_llvm_tool("llvm-nm", "--debug-syms", actual).stdout
    assert {*re.findall(r" (_\w+)", listing)} == {"_accessor", "_descriptor", "_fields", "_protocol"}
    assert "Module.swiftmodule" in run_llvm_tool("dsymutil", "--symtab", actual).stdout.partition("N_AST")[2]
    assert structure.diff(actual, project.link(*arguments, linker="lld", output_path="lld")) == []


@pytest.mark.parametrize("workload", ["epos-objc-ios", "skia-arm64"])
def test_workload_metadata_matches_both_reference_linkers(tmp_path, workload):
    directory = workloads.build_workload(workload)
    run_probelink("link", "@link.rsp", "-o", tmp_path / "actual", cwd=directory)
    for reference_linker, flags in (("lld", []), ("ld64", ["-no_objc_category_merging"])):
        run(
            find_reference_linker(reference_linker),
            "@link.rsp",
            *flags,
            "-o",
            tmp_path / reference_linker,
            cwd=directory,
        )
    actual, lld_metadata, ld64_metadata = (
        ObjcMetadata(tmp_path / file_name) for file_name in ("actual", "lld", "ld64")
    )
    assert actual.read_classes() == lld_metadata.read_classes() == ld64_metadata.read_classes()
    assert actual.read_selector_references() == sorted(set(lld_metadata.read_selector_references())) != []
    assert actual.read_class_references() == ld64_metadata.read_class_references()
    assert actual.read_cfstrings() == lld_metadata.read_cfstrings() == ld64_metadata.read_cfstrings()
    assert (
        actual.read_image_info_flags() == lld_metadata.read_image_info_flags() == ld64_metadata.read_image_info_flags()
    )


def test_corrupt_metadata_links_or_is_rejected(tmp_path):
    project = Project(tmp_path)
    objects = compile_library(project)
    arguments = [
        "-arch",
        "arm64",
        "-platform_version",
        "macos",
        "13",
        "13",
        *DYLIB_OPTIONS,
        *objects,
        "-o",
        tmp_path / "out",
    ]
    arguments += ["-objc_category_merging", "--check-category-conflicts"]
    link_ignoring_warnings(*arguments)
    outcomes = FuzzOutcomes()
    for seed in range(get_fuzz_run_count(100)):
        rng = random.Random(seed)
        fuzzed_path = rng.choice(objects)
        original_bytes = fuzzed_path.read_bytes()
        contents = bytearray(original_bytes)
        for _ in range(rng.randint(1, 6)):
            contents[rng.randrange(len(contents) // 4, len(contents))] = rng.choice([0, 1, 255, rng.randrange(256)])
        fuzzed_path.write_bytes(contents)
        for message in outcomes.try_link(seed, *arguments):
            # An error in a list that the linker synthesized names that list instead of an input.
            assert fuzzed_path.name in message or "__OBJC_$_" in message, f"seed {seed}"
        fuzzed_path.write_bytes(original_bytes)
    outcomes.assert_minimum_fractions(link_fraction=0.3, error_fraction=0.3)


def test_metadata_survives_a_relocatable_link_and_icf(tmp_path):
    project = Project(tmp_path)
    objects = compile_library(project)
    expected = ObjcMetadata(project.link(*DYLIB_OPTIONS, *objects))
    relinked_metadata = ObjcMetadata(
        project.link(*DYLIB_OPTIONS, project.link("-r", *objects, output_path="merged.o"), output_path="twice")
    )
    assert relinked_metadata.read_classes() == expected.read_classes()
    assert relinked_metadata.method_list_formats == expected.method_list_formats
    folded_metadata = ObjcMetadata(project.link(*DYLIB_OPTIONS, *objects, "--icf=all", output_path="folded"))
    radius_implementations = {
        folded_metadata.read_classes()[f"-_OBJC_CLASS_$_{name}"].methods["radius"].implementation
        for name in ("Root", "Shape")
    }
    assert len(radius_implementations) == 1
    assert radius_implementations.pop().endswith(" radius]")
