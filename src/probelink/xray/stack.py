"""Computes the distinct call stacks of a trace, with the call count and duration of each."""

import heapq
from collections.abc import Iterator, Sequence

from probelink.xray.reading.call_tree import CALL_COUNT, LEAF_CALL_COUNT, LEAF_TICKS, NO_PARENT, TOTAL_TICKS, CallTree
from probelink.xray.reading.trace import Trace

__all__ = ["Stacks", "stacks"]

TOP_STACK_COUNT = 10
NAME_COLUMN_WIDTH = 60
FOLDED_NAME_REPLACEMENTS = str.maketrans(";\n\r", ",  ")  # these characters are delimiters in the folded format


class Stacks:
    """The call tree of a trace, as columns indexed by node. Durations are in ticks.

    A root has the parent NO_PARENT. It represents one thread if `by_thread` is set, and otherwise all threads.
    """

    def __init__(self, trace: Trace, tree: CallTree) -> None:
        self.trace = trace
        self.tree = tree
        self.by_thread = tree.by_thread
        self.preorder = tree.compute_preorder()
        self.parent = tree.get_parent_column()
        self.function = tree.get_function_column()
        self.calls = tree.get_counter_column(CALL_COUNT)
        self.ticks = tree.get_counter_column(TOTAL_TICKS)
        self.leaf_calls = tree.get_counter_column(LEAF_CALL_COUNT)
        self.leaf_ticks = tree.get_counter_column(LEAF_TICKS)

    def get_name(self, node: int) -> str:
        """Return the name of the function of `node`, which must not be a root."""
        return self.trace.symbolizer.get_name(self.function[node])

    def get_thread_id(self, root: int) -> int:
        return self.trace.log.get_thread_id(self.function[root])

    def get_path(self, node: int) -> list[int]:
        """Return the nodes from the outermost call down to `node`."""
        nodes = []
        while self.parent[node] != NO_PARENT:
            nodes.append(node)
            node = self.parent[node]
        return nodes[::-1]

    def group_nodes_by_root(self) -> dict[int, list[int]]:
        """Return the descendants of each root, in preorder."""
        nodes_by_root: dict[int, list[int]] = {}
        for node in self.preorder:
            if self.parent[node] == NO_PARENT:
                descendants = nodes_by_root[node] = []
            else:
                descendants.append(node)
        return nodes_by_root


def stacks(trace: Trace, *, by_thread: bool = True, follow_tail_calls: bool = True) -> Stacks:
    """Return the call tree of `trace`, with a separate root for each thread if `by_thread` is set.

    With `follow_tail_calls`, the target of a tail call is a child of the function that made the call.
    """
    (tree,) = trace.aggregate_calls(lambda: [CallTree(by_thread)], follow_tail_calls)
    return Stacks(trace, tree)


def format_folded_stacks(call_stacks: Stacks, count_calls: bool = False) -> Iterator[str]:
    """Yield a line for each stack in the folded format, with its call count if `count_calls`, or else its self time.

    Self time is used because a flame graph adds the time of the children.
    """
    values = call_stacks.calls if count_calls else call_stacks.tree.compute_self_ticks()
    for root, nodes in call_stacks.group_nodes_by_root().items():
        line = f"thread_{call_stacks.get_thread_id(root)};" if call_stacks.by_thread else ""
        # In preorder, the previous line starts with the line of the current node's parent.
        line_lengths = {root: len(line)}
        for node in nodes:
            parent_line = line[: line_lengths[call_stacks.parent[node]]]
            line = f"{parent_line}{call_stacks.get_name(node).translate(FOLDED_NAME_REPLACEMENTS)};"
            line_lengths[node] = len(line)
            yield f"{line} {values[node]}\n"


def format_top_stacks(call_stacks: Stacks, per_thread: bool = False) -> Iterator[str]:
    """Yield llvm-xray's report of the top stacks by leaf time and by leaf call count, overall or `per_thread`."""
    if not per_thread:
        yield from format_rankings(call_stacks, call_stacks.preorder)
        return
    for root, nodes in call_stacks.group_nodes_by_root().items():
        yield f"Thread {call_stacks.get_thread_id(root)}:\n"
        yield from format_rankings(call_stacks, nodes)
        yield "\n"


def format_rankings(call_stacks: Stacks, nodes: Sequence[int]) -> Iterator[str]:
    leaf_calls, leaf_ticks = call_stacks.leaf_calls, call_stacks.leaf_ticks
    leaves = [node for node in nodes[::-1] if leaf_calls[node] or leaf_ticks[node]]
    yield f"\nUnique Stacks: {len(leaves)}\n"
    for title, values in (("Sum", leaf_ticks), ("Count", leaf_calls)):
        yield f"Top {TOP_STACK_COUNT} Stacks by leaf {title.lower()}:\n\n"
        for leaf in heapq.nlargest(TOP_STACK_COUNT, leaves, key=values.__getitem__):
            yield f"{title}: {values[leaf]}\n"
            yield from format_stack(call_stacks, leaf)
        yield "\n"


def format_stack(call_stacks: Stacks, leaf: int) -> Iterator[str]:
    """Yield a table of the path to `leaf`. Its last row counts leaf calls, and its other rows count non-leaf calls."""
    row_format = f"{{:<5}} {{:<{NAME_COLUMN_WIDTH}}} {{:>12}} {{:>16}}\n"
    yield row_format.format("lvl", "function", "count", "sum")
    for level, node in enumerate(call_stacks.get_path(leaf)):
        call_count, ticks = call_stacks.leaf_calls[node], call_stacks.leaf_ticks[node]
        if node != leaf:
            call_count, ticks = call_stacks.calls[node] - call_count, call_stacks.ticks[node] - ticks
        name = call_stacks.get_name(node)
        if len(name) > NAME_COLUMN_WIDTH:
            name = name[: NAME_COLUMN_WIDTH - 3] + "..."
        yield row_format.format(f"#{level}", name, call_count, ticks)
    yield "\n"
