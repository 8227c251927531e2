"""The control flow graph matches each `adrp` with its uses."""

import pytest

from testkit.structure.arm64_flow import ControlFlowGraph

pytestmark = pytest.mark.quick


def test_definitions_and_uses_follow_branches():
    adrp_x8, load_d8, skip_two, ret = 0x90000008, 0xFD400108, 0x14000003, 0xD65F03C0
    graph = ControlFlowGraph([adrp_x8, skip_two, adrp_x8, ret, load_d8, load_d8])
    assert (graph.find_definitions(5), graph.find_uses(0), graph.find_uses(2)) == ({0}, {4, 5}, set())
