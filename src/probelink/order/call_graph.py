"""Call-chain clustering (C3), as in lld's `CallGraphSort.cpp`.

Each node's cluster is appended to that of its most frequent caller, and the clusters are sorted by decreasing density.
"""

lazy from collections.abc import Callable, Iterator, Mapping

UNLIKELY_CALLER_RATIO = 10  # a caller is ignored if it makes at most 1 in this many of the callee's calls
MAX_DENSITY_DEGRADATION = 8  # the largest factor by which a merge may reduce the density of the caller's cluster


class Cluster:
    """An element of a disjoint-set forest of nodes. A root has the totals of its set, and heads its list of members."""

    __slots__ = ("call_count", "last_member", "next_member", "node", "parent", "size")

    def __init__(self, node: int, size: int) -> None:
        self.node, self.size, self.call_count = node, size, 0
        self.parent: Cluster | None = None  # the cluster that this one was appended to, or an ancestor of that
        self.next_member: Cluster | None = None
        self.last_member = self

    def find_root(self) -> Cluster:
        """Return the cluster that now contains `node`, and halve the path to it."""
        cluster = self
        while parent := cluster.parent:
            cluster.parent = parent.parent or parent
            cluster = cluster.parent
        return cluster

    def iterate_nodes(self) -> Iterator[int]:
        member: Cluster | None = self
        while member:
            yield member.node
            member = member.next_member

    def get_density(self) -> float:
        """Return the number of incoming calls per byte."""
        return self.call_count / self.size if self.size else 0

    def can_merge(self, other_cluster: Cluster, max_size: int) -> bool:
        merged_size = self.size + other_cluster.size
        if other_cluster is self or merged_size > max_size:
            return False
        min_density = self.get_density() / MAX_DENSITY_DEGRADATION
        return merged_size == 0 or (self.call_count + other_cluster.call_count) / merged_size >= min_density

    def merge_cluster(self, other_cluster: Cluster) -> None:
        other_cluster.parent = self
        self.last_member.next_member, self.last_member = other_cluster, other_cluster.last_member
        self.size += other_cluster.size
        self.call_count += other_cluster.call_count


def order_by_calls(
    call_counts: Mapping[tuple[int, int], int], get_size: Callable[[int], int], page_size: int
) -> list[int]:
    """Order the nodes in `call_counts`, whose keys are (caller, callee). No merged cluster exceeds `page_size`."""
    node_cluster: dict[int, Cluster] = {}
    best_callers: dict[int, tuple[int, int]] = {}  # by callee: (caller, call count)
    for (caller, callee), call_count in call_counts.items():
        for node in caller, callee:
            if node not in node_cluster:
                node_cluster[node] = Cluster(node, get_size(node))
        node_cluster[callee].call_count += call_count
        if caller != callee and (callee not in best_callers or call_count > best_callers[callee][1]):
            best_callers[callee] = caller, call_count
    likely_callers = {
        callee: caller
        for callee, (caller, call_count) in best_callers.items()
        if call_count * UNLIKELY_CALLER_RATIO > node_cluster[callee].call_count
    }
    for node in sorted(node_cluster, key=lambda node: -node_cluster[node].get_density()):
        if node in likely_callers:
            cluster, caller_cluster = node_cluster[node], node_cluster[likely_callers[node]].find_root()
            if caller_cluster.can_merge(cluster, page_size):
                caller_cluster.merge_cluster(cluster)
    clusters = [cluster for cluster in node_cluster.values() if not cluster.parent]
    clusters.sort(key=lambda cluster: -cluster.get_density())
    return [node for cluster in clusters for node in cluster.iterate_nodes()]
