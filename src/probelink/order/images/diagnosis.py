"""Determines why a profile's name matches no symbol, and finds the symbols to which it may have been renamed."""

import re
from dataclasses import dataclass
lazy from collections.abc import Callable

from probelink.demangle import MANGLED_PREFIXES, demangle
from probelink.formats.profdata import UNNAMED_PREFIX
from probelink.named_tuples import NamedTuple
from probelink.order.names import get_profile_name_root
lazy from probelink.order.images.layout import ImageOrder

MAX_CANDIDATES = 5
# The keys are the documented values of `reason` in the JSON report.
REASON_TITLES = {
    "suffix": "Symbol has a different suffix",
    "signature": "Signature changed",
    "stripped": "Local function, and an image has no local symbols: probably stripped",
    "gone": "Not found: stale, inlined, stripped, or defined in an image that is not an input",
    "unnamed": "Unnamed: the profile has a hash with no function record",
}

OBJC_METHOD_PREFIXES = ("-[", "+[")
RUST_TRAIT_METHOD_PREFIXES = ("<", "_<")  # as in `<Type as Trait>::method`
ABI_TAG_OR_RUST_HASH = re.compile(r"\[abi:[^\]]*\]|::h[0-9a-f]{16}$")
OPERATOR_NAME = re.compile(r"\boperator(\(\)| ?[^\w(]+?(?=\(| ?<\w)| [^(]+)")
BRACKET = re.compile(r"[<>()]")


class Candidate(NamedTuple):
    """A symbol that may be the new name of an unresolved function."""

    image: str  # the image's path
    symbol: str


@dataclass
class Unresolved:
    """A name in the profile that no image defines."""

    name: str
    reference_count: int
    reason: str  # a key of REASON_TITLES
    candidates: list[Candidate]

    @property
    def demangled(self) -> str:
        return demangle(get_profile_name_root(self.name))


def strip_clone_suffix(name: str) -> str:
    """Return `name` without the suffix of a compiler-generated clone, such as `.cold.1` or `.isra.0`."""
    return name if name.startswith(OBJC_METHOD_PREFIXES) else name[:1] + name[1:].partition(".")[0]


def get_qualified_name(name: str) -> str:
    """Return the demangled C++ or Rust `name` without its return type, parameters and template arguments."""
    if name.isidentifier() and not name.startswith(MANGLED_PREFIXES):  # a C name
        return name
    is_legacy_rust_name = name.startswith("_ZN") and "$" in name  # its dots are not a clone suffix
    signature = ABI_TAG_OR_RUST_HASH.sub("", demangle(name if is_legacy_rust_name else strip_clone_suffix(name)))
    signature = signature.replace("(anonymous namespace)::", "")
    # Operators are hex-encoded so that their brackets and spaces are not parsed as delimiters.
    signature = OPERATOR_NAME.sub(lambda match: "operator" + match[1].strip().encode(errors="replace").hex(), signature)
    if signature.startswith(RUST_TRAIT_METHOD_PREFIXES + OBJC_METHOD_PREFIXES):
        return signature
    return strip_argument_lists(signature).rpartition(" ")[2]


def strip_argument_lists(signature: str) -> str:
    """Return `signature` without its `<...>` and `(...)` groups and its trailing qualifiers, such as `const`."""
    fragments, depth, offset = [], 0, 0
    for bracket in BRACKET.finditer(signature):
        if depth == 0:
            fragments.append(signature[offset : bracket.start()])
        depth += 1 if bracket[0] in "<(" else -1
        offset = bracket.end()
    if "::" in signature[offset:] or not fragments:
        fragments.append(signature[offset:])
    return "".join(fragments)


def index_candidates(images: list[ImageOrder], normalize_name: Callable[[str], str]) -> dict[str, list[Candidate]]:
    """Index the symbols of `images` by `normalize_name`.

    Functions that the profile already matches are excluded, because such an overload is not a renamed function.
    """
    candidates: dict[str, list[Candidate]] = {}
    for image in images:
        matched_nodes = {node for nodes in image.nodes_by_name for node in nodes}
        for node, symbols in enumerate(image.node_symbols):
            if node not in matched_nodes:
                for symbol in symbols:
                    key = normalize_name(image.get_ir_name(symbol.name))
                    candidates.setdefault(key, []).append(Candidate(image.path, symbol.name))
    return candidates


def diagnose_unresolved_names(reference_counts: dict[str, int], images: list[ImageOrder]) -> list[Unresolved]:
    """Diagnose each name in `reference_counts`, which none of `images` defines, in descending order of count."""
    if not reference_counts:
        return []
    candidate_indexes = [
        ("suffix", strip_clone_suffix, index_candidates(images, strip_clone_suffix)),
        ("signature", get_qualified_name, index_candidates(images, get_qualified_name)),
    ]
    has_stripped_image = any(image.is_stripped for image in images)

    def diagnose_name(name: str) -> tuple[str, list[Candidate]]:
        if name.startswith(UNNAMED_PREFIX):
            return "unnamed", []
        for reason, normalize_name, candidate_index in candidate_indexes:
            if candidates := candidate_index.get(normalize_name(get_profile_name_root(name))):
                return reason, candidates[:MAX_CANDIDATES]
        is_local = ";" in name
        return "stripped" if is_local and has_stripped_image else "gone", []

    sorted_names = sorted(reference_counts, key=reference_counts.__getitem__, reverse=True)
    return [Unresolved(name, reference_counts[name], *diagnose_name(name)) for name in sorted_names]
