"""Partition refinement: splits classes of nodes until corresponding edges of all members lead to the same class.

This is DFA minimization, so mutually recursive functions can be equivalent. The algorithm is from Valmari's "Fast brief
practical DFA minimization" (2012). For n nodes and m edges it takes O(m log n) steps, regardless of the call depth.
"""

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.types import I32s, i64


@cython.final
@cython.cclass
class Partition:
    """A partition of integers into numbered sets. Each set is a range of `elements`, with its marked elements first."""

    elements: I32s

    # Indexed by element.
    element_index: I32s  # the index of the element in `elements`
    element_set: I32s

    # Indexed by set.
    set_start: I32s
    set_end: I32s
    marked_count: I32s

    set_count: i64
    pending_sets: I32s  # the sets that have a marked element
    pending_count: i64

    def __init__(self, capacity: int) -> None:
        self.elements, self.element_index, self.element_set = [allocate_i32s(capacity) for _ in range(3)]
        self.set_start, self.set_end, self.marked_count = [allocate_i32s(capacity) for _ in range(3)]
        self.pending_sets = allocate_i32s(capacity)
        self.set_count = self.pending_count = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_set(self, start_index: i64) -> i64:
        """Add an empty set at `start_index` of `elements`, and return its ID."""
        self.set_start[self.set_count] = self.set_end[self.set_count] = start_index
        self.set_count += 1
        return self.set_count - 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def append_element(self, set_id: i64, element: i64) -> None:
        index: i64 = self.set_end[set_id]
        self.elements[index], self.element_index[element], self.element_set[element] = element, index, set_id
        self.set_end[set_id] += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_element(self, element: i64) -> None:
        """Swap `element`, which must be unmarked, with the first unmarked element of its set, and mark it."""
        set_id: i64 = self.element_set[element]
        if not self.marked_count[set_id]:
            self.pending_sets[self.pending_count] = set_id
            self.pending_count += 1
        old_index: i64 = self.element_index[element]
        new_index: i64 = self.set_start[set_id] + self.marked_count[set_id]
        displaced_element: i64 = self.elements[new_index]
        self.elements[old_index], self.element_index[displaced_element] = displaced_element, old_index
        self.elements[new_index], self.element_index[element] = element, new_index
        self.marked_count[set_id] += 1

    @cython.cfunc
    @cython.nogil
    def split_sets(self) -> None:
        """Separate the marked from the unmarked elements of each set. The smaller subset becomes the new set."""
        for pending_index in range(self.pending_count):
            old_set: i64 = self.pending_sets[pending_index]
            split_index: i64 = self.set_start[old_set] + self.marked_count[old_set]
            self.marked_count[old_set] = 0
            if split_index == self.set_end[old_set]:
                continue
            new_set: i64 = self.add_set(split_index)
            if split_index - self.set_start[old_set] <= self.set_end[old_set] - split_index:
                self.set_start[new_set], self.set_start[old_set] = self.set_start[old_set], split_index
            else:
                self.set_end[new_set], self.set_end[old_set] = self.set_end[old_set], split_index
            for index in range(self.set_start[new_set], self.set_end[new_set]):
                self.element_set[self.elements[index]] = new_set
        self.pending_count = 0


def refine_partition(representative: I32s, first_edge: I32s, edge_count: I32s, edges: I32s) -> I32s:
    """Return the final class ID of each node.

    `representative` maps each node to the lowest node of its initial class. The members of a class must have the same
    `edge_count`, and their edges are compared by position. A node's destinations start at its `first_edge` in `edges`.
    """
    refiner: PartitionRefiner = PartitionRefiner(first_edge, edge_count, edges)
    class_size: I32s = allocate_i32s(len(representative))
    with cython.nogil:
        refiner.partition_nodes(representative, class_size)
        refiner.partition_transitions()
        refiner.refine_until_stable()
    return refiner.classes.element_set


@cython.final
@cython.cclass
class PartitionRefiner:
    """Refines a partition of the nodes together with a partition of the transitions.

    A transition is an edge that may distinguish the members of a class. Transitions are numbered from 1.
    """

    first_edge: I32s
    edge_count: I32s
    edges: I32s
    classes: Partition  # the partition of the nodes
    splitters: Partition  # the partition of the transitions
    source_node: I32s  # indexed by transition
    first_incoming: I32s  # indexed by node: the head of the linked list of the transitions that lead to it
    next_incoming: I32s  # indexed by transition

    def __init__(self, first_edge: I32s, edge_count: I32s, edges: I32s) -> None:
        self.first_edge, self.edge_count, self.edges = first_edge, edge_count, edges
        self.classes, self.first_incoming = Partition(len(first_edge)), allocate_i32s(len(first_edge))
        self.splitters = Partition(len(edges) + 1)
        self.source_node, self.next_incoming = allocate_i32s(len(edges) + 1), allocate_i32s(len(edges) + 1)

    @cython.cfunc
    @cython.nogil
    def partition_nodes(self, representative: I32s, class_size: I32s) -> None:
        """Create the initial classes. `class_size` is a zeroed scratch array that is indexed by representative."""
        for node in range(len(representative)):
            class_size[representative[node]] += 1
        next_start: i64 = 0
        for node in range(len(representative)):
            if representative[node] == node:
                self.classes.element_set[node] = self.classes.add_set(next_start)
                next_start += class_size[node]
            self.classes.append_element(self.classes.element_set[representative[node]], node)

    @cython.cfunc
    @cython.nogil
    def partition_transitions(self) -> None:
        """Create a splitter for each class and edge position, unless all of those edges lead to the same node."""
        transition: i64 = 1
        for class_id in range(self.classes.set_count):
            start_index, end_index = self.classes.set_start[class_id], self.classes.set_end[class_id]
            if end_index - start_index < 2:
                continue
            for position in range(self.edge_count[self.classes.elements[start_index]]):
                if self.has_distinct_destinations(start_index, end_index, position):
                    splitter: i64 = self.splitters.add_set(transition)
                    for index in range(start_index, end_index):
                        destination: i64 = self.get_destination(index, position)
                        self.splitters.append_element(splitter, transition)
                        self.source_node[transition] = self.classes.elements[index]
                        self.next_incoming[transition] = self.first_incoming[destination]
                        self.first_incoming[destination] = transition
                        transition += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_destination(self, index: i64, position: i64) -> i64:
        """Return the destination of the edge at `position` of the node `classes.elements[index]`."""
        return self.edges[self.first_edge[self.classes.elements[index]] + position]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def has_distinct_destinations(self, start_index: i64, end_index: i64, position: i64) -> bool:
        first_destination: i64 = self.get_destination(start_index, position)
        index: i64 = start_index
        while index < end_index and self.get_destination(index, position) == first_destination:
            index += 1
        return index < end_index

    @cython.cfunc
    @cython.nogil
    def refine_until_stable(self) -> None:
        """Split the splitters by each class that they lead to, and the source classes by each new splitter."""
        class_id: i64 = 0
        splitter: i64 = self.splitters.set_count
        while class_id < self.classes.set_count:
            for index in range(self.classes.set_start[class_id], self.classes.set_end[class_id]):
                transition: i64 = self.first_incoming[self.classes.elements[index]]
                while transition:
                    self.splitters.mark_element(transition)
                    transition = self.next_incoming[transition]
            self.splitters.split_sets()
            class_id += 1
            while splitter < self.splitters.set_count:
                for index in range(self.splitters.set_start[splitter], self.splitters.set_end[splitter]):
                    self.classes.mark_element(self.source_node[self.splitters.elements[index]])
                self.classes.split_sets()
                splitter += 1
