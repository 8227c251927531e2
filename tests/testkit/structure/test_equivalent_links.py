"""The structural diff reports no differences between equivalent links."""

import random

import pytest

from testkit import workloads
from testkit.packages import fetch_apple_ld64
from testkit.project import Project
from testkit.structure import LD64_OPTIONS, LLD_OPTIONS, diff
from testkit.tools import get_llvm_tool, run

ARCHITECTURES_64_BIT = ["arm64", "x86_64"]


@pytest.mark.parametrize("arch", ARCHITECTURES_64_BIT)
def test_symbol_order_and_fixup_format_are_ignored(get_sample, arch):
    classic_image = get_sample(arch).link("classic", "-no_fixup_chains")
    chained_image = get_sample(arch).link(
        "chained", "-fixup_chains", "-order_file", "order.txt", "-headerpad", "0x1230"
    )
    assert diff(classic_image, chained_image) == []
    assert diff(chained_image, classic_image) == []


@pytest.mark.parametrize("arch", ["armv7", "arm64_32"])
def test_symbol_order_is_ignored_on_32_bit_targets(get_sample, arch):
    original_image = get_sample(arch).link("original", linker="ld64")
    reordered_image = get_sample(arch).link(
        "reordered", "-order_file", "order.txt", "-headerpad", "0x1230", linker="ld64"
    )
    assert original_image.read_bytes() != reordered_image.read_bytes()
    assert diff(reordered_image, original_image) == []


@pytest.mark.parametrize("arch", ARCHITECTURES_64_BIT)
def test_lua_is_equivalent_when_shuffled_or_linked_by_ld64(tmp_path, arch):
    def link_lua(linker, output_name, *options):
        run(linker, "@link.rsp", *options, "-o", tmp_path / output_name, cwd=workloads.build_workload(f"lua-{arch}"))
        return tmp_path / output_name

    original_image = link_lua(get_llvm_tool("ld64.lld"), "original", *LLD_OPTIONS)
    symbol_names = run(get_llvm_tool("llvm-nm"), "--defined-only", "--just-symbol-name", original_image).stdout.split()
    random.Random(0).shuffle(symbol_names)
    (order_file := tmp_path / "order").write_text("\n".join(symbol_names))
    assert (
        diff(link_lua(get_llvm_tool("ld64.lld"), "shuffled", *LLD_OPTIONS, "-order_file", order_file), original_image)
        == []
    )
    assert diff(link_lua(fetch_apple_ld64(), "apple", *LD64_OPTIONS), original_image) == []


def test_thunks_and_branch_islands_are_equivalent_to_direct_branches(tmp_path):
    project = Project(tmp_path)
    padding = "".join(f"_padding{index}: .space 0x100000\n" for index in range(130))
    source = f".globl _near, _far\n.p2align 2\n_near: bl _far\nret\n{padding}_far: ret\n.subsections_via_symbols"
    arguments = ["-dylib", "-install_name", "far", project.compile("far.s", source)]
    direct_image = project.link(
        *arguments, "-order_file", project.write_file("order", "_near\n_far"), linker="lld", output_path="direct"
    )
    for linker in ("lld", "ld64"):
        indirect_image = project.link(*arguments, linker=linker)
        assert any(suffix in run(get_llvm_tool("llvm-nm"), indirect_image).stdout for suffix in (".thunk", ".island"))
        assert diff(indirect_image, direct_image, ignore=["header"]) == []
    for path in (direct_image.output_path, indirect_image.output_path, arguments[-1]):
        path.unlink()
