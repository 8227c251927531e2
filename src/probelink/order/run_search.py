"""A local search that reduces the page fault area, averaged over all start addresses, by moving runs of nodes.

On average, linking two chains of nodes saves each prefix `page_size - gap` bytes, where `gap` is the distance between
the prefix's last node in the left chain and its first node in the right chain. The gain of a move therefore depends
only on the nodes within one page of the links that it removes and creates.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u64s
from probelink.columns.types import I32s, I64s, U64s, i64, u64
from probelink.order.prng import Prng, draw_integer
from probelink.order.traces import WORD_BITS, count_bits

NO_NODE = -1
PREVIOUS = 0
NEXT = 1
MAX_NEIGHBORS = 256  # the maximum number of nodes to scan on each side of a link, even if the page has more
MAX_STEPS = WORD_BITS + 2  # the empty set, a step for each prefix of a word, and the terminator
MAX_RUN_LENGTH_LOG2 = 6
DESTINATIONS_PER_MOVE = 3
SAMPLES_PER_DESTINATION = 24


@cython.final
@cython.cclass
class RunSearch:
    """Hill climbing on a doubly linked list of the nodes, which is initially in ascending order."""

    bitsets: U64s  # has the same layout as `PrefixSample.bitsets`
    words_per_bitset: i64
    node_size: I64s
    page_size: i64
    links: I32s  # by 2 * node + direction, which is PREVIOUS or NEXT
    # The nodes within one page of a link on one side of it, nearest first
    neighbor_bitset: I32s  # the index of the node's first word in `bitsets`
    neighbor_distance: I64s  # the node's distance from the link, in bytes
    # For each side of a link and each word, the prefixes that occur within a distance of the link are a step function
    # of that distance. Its steps start at index `MAX_STEPS * (2 * word_index + direction)`, with an empty set.
    step_prefixes: U64s
    step_distance: I64s  # ascending; the item after the last step is greater than `page_size`
    last_step: I64s  # by 2 * word_index + direction
    prng: Prng

    def __init__(self, bitsets: U64s, words_per_bitset: int, node_size: I64s, page_size: int) -> None:
        self.bitsets, self.words_per_bitset = bitsets, words_per_bitset
        self.node_size, self.page_size = node_size, page_size
        self.links = allocate_i32s(2 * len(node_size))
        for node in range(len(node_size)):
            self.links[2 * node + PREVIOUS] = node - 1 if node > 0 else NO_NODE
            self.links[2 * node + NEXT] = node + 1 if node + 1 < len(node_size) else NO_NODE
        self.neighbor_bitset = allocate_i32s(MAX_NEIGHBORS)
        self.neighbor_distance = allocate_i64s(MAX_NEIGHBORS)
        self.step_prefixes = allocate_u64s(2 * words_per_bitset * MAX_STEPS)
        self.step_distance = allocate_i64s(2 * words_per_bitset * MAX_STEPS)
        self.last_step = allocate_i64s(2 * words_per_bitset)
        self.prng = Prng()

    def optimize_order(self, move_count: i64) -> list[int]:
        """Try `move_count` random moves, and return the resulting order."""
        with cython.nogil:
            for _ in range(move_count):
                self.try_move()
        node: i64 = 0
        while self.links[2 * node + PREVIOUS] != NO_NODE:
            node = self.links[2 * node + PREVIOUS]
        order = []
        while node != NO_NODE:
            order.append(node)
            node = self.links[2 * node + NEXT]
        return order

    @cython.cfunc
    @cython.nogil
    def collect_neighbors(self, node: i64, direction: i64) -> i64:
        """Store the nodes within one page, from `node` in `direction`, as neighbors. Return their number."""
        neighbor_count: i64 = 0
        distance: i64 = 0
        while node != NO_NODE and distance < self.page_size and neighbor_count < MAX_NEIGHBORS:
            self.neighbor_bitset[neighbor_count] = node * self.words_per_bitset
            self.neighbor_distance[neighbor_count] = distance
            distance += self.node_size[node]
            node = self.links[2 * node + direction]
            neighbor_count += 1
        return neighbor_count

    @cython.cfunc
    @cython.nogil
    def scan_chain(self, node: i64, direction: i64) -> None:
        """Compute the steps of one side of a link, at which the chain continues from `node` in `direction`."""
        neighbor_count: i64 = self.collect_neighbors(node, direction)
        for word_index in range(self.words_per_bitset):
            step: i64 = MAX_STEPS * (2 * word_index + direction) + 1
            prefixes: u64 = 0
            for index in range(neighbor_count):
                # A step without new prefixes is overwritten, because a branch would be unpredictable.
                previous_prefixes: u64 = prefixes
                prefixes |= self.bitsets[self.neighbor_bitset[index] + word_index]
                self.step_prefixes[step], self.step_distance[step] = prefixes, self.neighbor_distance[index]
                step += prefixes != previous_prefixes
            self.step_distance[step] = self.page_size + 1
            self.last_step[2 * word_index + direction] = step - 1

    @cython.cfunc
    @cython.nogil
    def compute_link_gain(self) -> i64:
        """Return the bytes saved by linking the chains that were last scanned in each direction.

        A page that spans the link has `left_size` bytes before it. The gain is the sum, over each `left_size`, of the
        number of prefixes that occur in that page on both sides of the link.
        """
        gain: i64 = 0
        for word_index in range(self.words_per_bitset):
            left_step: i64 = MAX_STEPS * (2 * word_index + PREVIOUS)
            right_step: i64 = self.last_step[2 * word_index + NEXT]
            left_size: i64 = 0
            while right_step > MAX_STEPS * (2 * word_index + NEXT):
                left_limit: i64 = self.step_distance[left_step + 1]
                right_limit: i64 = self.page_size - self.step_distance[right_step]
                shared_prefixes: u64 = self.step_prefixes[left_step] & self.step_prefixes[right_step]
                gain += count_bits(shared_prefixes) * (min(left_limit, right_limit) - left_size)
                left_size = min(left_limit, right_limit)
                left_step += left_limit <= right_limit
                right_step -= left_limit > right_limit
        return gain

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def link_nodes(self, left_node: i64, right_node: i64) -> None:
        if left_node != NO_NODE:
            self.links[2 * left_node + NEXT] = right_node
        if right_node != NO_NODE:
            self.links[2 * right_node + PREVIOUS] = left_node

    @cython.cfunc
    @cython.nogil
    def unlink_run(self, predecessor: i64, head: i64, tail: i64, successor: i64) -> None:
        self.link_nodes(NO_NODE, head)
        self.link_nodes(tail, NO_NODE)
        self.link_nodes(predecessor, successor)

    @cython.cfunc
    @cython.nogil
    def compute_insertion_gain(self, predecessor: i64, head: i64, tail: i64, successor: i64) -> i64:
        """Return the gain of inserting the unlinked run from `head` to `tail` between `predecessor` and `successor`."""
        self.scan_chain(predecessor, PREVIOUS)
        self.scan_chain(head, NEXT)
        gain: i64 = self.compute_link_gain()
        self.scan_chain(successor, NEXT)
        gain -= self.compute_link_gain()
        self.links[2 * head + PREVIOUS] = predecessor
        self.scan_chain(tail, PREVIOUS)
        self.links[2 * head + PREVIOUS] = NO_NODE
        return gain + self.compute_link_gain()

    @cython.cfunc
    @cython.nogil
    def reverse_run(self, head: i64) -> None:
        """Reverse the unlinked run that starts at `head`."""
        node: i64 = head
        while node != NO_NODE:
            next_node: i64 = self.links[2 * node + NEXT]
            self.links[2 * node + NEXT] = self.links[2 * node + PREVIOUS]
            self.links[2 * node + PREVIOUS] = next_node
            node = next_node

    @cython.cfunc
    @cython.nogil
    def compute_hamming_distance(self, node: i64, other_node: i64) -> i64:
        """Return the number of prefixes that contain exactly one of `node` and `other_node`."""
        distance: i64 = 0
        for word_index in range(self.words_per_bitset):
            node_bits: u64 = self.bitsets[node * self.words_per_bitset + word_index]
            distance += count_bits(node_bits ^ self.bitsets[other_node * self.words_per_bitset + word_index])
        return distance

    @cython.cfunc
    @cython.nogil
    def sample_similar_node(self, head: i64, run_length: i64) -> i64:
        """Return the node most similar to `head` in a random sample outside the run at `head`, or NO_NODE."""
        best_node: i64 = NO_NODE
        best_distance: i64 = self.words_per_bitset * WORD_BITS + 1
        for _ in range(SAMPLES_PER_DESTINATION):
            node: i64 = draw_integer(self.prng, len(self.node_size))
            distance: i64 = self.compute_hamming_distance(head, node)
            if distance < best_distance and not self.is_in_run(node, head, run_length):
                best_node, best_distance = node, distance
        return best_node

    @cython.cfunc
    @cython.nogil
    def is_in_run(self, node: i64, head: i64, run_length: i64) -> bool:
        run_node: i64 = head
        for _ in range(run_length):
            if node == run_node:
                return True
            run_node = self.links[2 * run_node + NEXT]
        return False

    @cython.cfunc
    @cython.nogil
    def try_move(self) -> None:
        """Unlink a random run, and reinsert it at its original position or at a sampled one with a higher gain."""
        head: i64 = draw_integer(self.prng, len(self.node_size))
        tail: i64 = head
        run_length: i64 = 1
        for _ in range(draw_integer(self.prng, 1 << draw_integer(self.prng, MAX_RUN_LENGTH_LOG2 + 1))):
            if self.links[2 * tail + NEXT] != NO_NODE:
                tail, run_length = self.links[2 * tail + NEXT], run_length + 1
        best_predecessor: i64 = self.links[2 * head + PREVIOUS]
        best_successor: i64 = self.links[2 * tail + NEXT]
        self.unlink_run(best_predecessor, head, tail, best_successor)
        best_gain: i64 = self.compute_insertion_gain(best_predecessor, head, tail, best_successor)
        best_head: i64 = head
        for _ in range(DESTINATIONS_PER_MOVE):
            if draw_integer(self.prng, 2):
                self.reverse_run(head)
                head, tail = tail, head
            predecessor: i64 = self.sample_similar_node(head, run_length)
            if predecessor != NO_NODE:
                successor: i64 = self.links[2 * predecessor + NEXT]
                gain: i64 = self.compute_insertion_gain(predecessor, head, tail, successor)
                if gain > best_gain:
                    best_gain, best_head, best_predecessor, best_successor = gain, head, predecessor, successor
        if head != best_head:
            self.reverse_run(head)
            head, tail = tail, head
        self.link_nodes(best_predecessor, head)
        self.link_nodes(tail, best_successor)
