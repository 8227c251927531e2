"""A structural diff of two images linked from the same inputs. It shares no code with probelink.

The *actual* image is compared with a *reference* image. The comparison ignores the choices that a linker is free to
make: the order and addresses of sections and atoms, GOT slots, stubs, thunks, relaxed GOT loads, merged literals, and
the fixup format. Link the reference with `LLD_OPTIONS` or `LD64_OPTIONS`, which disable optimizations that rewrite
code and data, and do not strip either image.

The input objects are read only to find the end of a literal or function, or to prove that the reference is incorrect.
This has the following consequences:

- Content that has no symbol and is not referenced is compared as part of the preceding content. In a reordered
  section its end is unknown, so the comparison is less strict.
- A 32-bit relative offset in data is resolved only if its bytes differ between the images.

The timestamps of objects in the debug map are not compared.

The kind `hidden-unwind` reports a function that has its predecessor's unwind rule in the actual image and no rule in
the reference. Either the actual image does not terminate the predecessor's range, or ld64.lld 22 let an empty section
shadow the function's entry. If `inputs` is passed, it is reported only if no object specifies the actual image's rule.

In this package, a variable with the prefix `ref_` belongs to the reference image, and its counterpart without the
prefix belongs to the actual image.
"""

import gc
import re
import struct
from collections import Counter, defaultdict

from testkit.structure import loading, properties, tables, validation
from testkit.structure.contents import ContentComparator
from testkit.structure.image import Image, MalformedError
from testkit.structure.inputs import InputObjects
from testkit.structure.pairing import Pairing
from testkit.structure.unwind import UnwindComparator
from testkit.structure.view import SymbolicTargets, View, collect_defined_symbols
lazy from testkit.structure import arm, arm64, x86_64

LLD_OPTIONS = ("-ignore_optimization_hints", "-no_objc_relative_method_lists", "--separate-cstring-literal-sections")
LD64_OPTIONS = ("-ignore_optimization_hints", "-no_deduplicate", "-no_objc_category_merging")

PROPERTY_READERS = {
    "header": properties.describe_header,
    "dylibs": properties.describe_dylibs,
    "sections": properties.describe_sections,
    "imports": properties.describe_imports,
    "symbols": properties.describe_symbols,
    "stabs": properties.describe_stabs,
    "strings": properties.describe_strings,
}
STRICT_PROPERTY_READERS = {
    "commands": loading.describe_commands,
    "segments": loading.describe_segments,
    "binds": loading.describe_binds,
}
KINDS = (
    *("malformed", "layout", "signature", *PROPERTY_READERS, *STRICT_PROPERTY_READERS),
    *("padding", "alignment", "exports", "initializers"),
    *("code", "data", "unwind", "hidden-unwind", "function-starts", "data-in-code"),
)


def diff(actual_path, reference_path, ignore=(), limit=10, inputs=(), is_strict=False):
    """Return one line for each difference between two images. Each line starts with an element of `KINDS`.

    `ignore` lists the kinds to omit. At most `limit` lines of each kind are returned, followed by the number of
    omitted lines. `inputs` lists the paths of the objects and archives that were linked. If `is_strict` is true, the
    images must also agree on the choices that `loading` describes.
    """
    if unknown_kinds := set(ignore) - set(KINDS):
        raise ValueError(f"`ignore` contains unknown difference kinds: {sorted(unknown_kinds)}")
    messages_by_kind = defaultdict(list)
    was_gc_enabled = gc.isenabled()
    gc.disable()  # The comparison allocates millions of tuples, and creates no reference cycles.
    try:
        for kind, message in _compare_images(Image(actual_path), Image(reference_path), ignore, inputs, is_strict):
            messages_by_kind[kind].append(message)
    except (MalformedError, struct.error, LookupError, ValueError) as error:
        return [f"malformed: {error!r}"]
    finally:
        if was_gc_enabled:
            gc.enable()
    return [line for kind in KINDS if kind not in ignore for line in _format_lines(kind, messages_by_kind[kind], limit)]


def _format_lines(kind, messages, limit):
    yield from (f"{kind}: {message}" for message in messages[:limit])
    if len(messages) > limit:
        yield f"{kind}: and {len(messages) - limit} more"


def create_views(images):
    """Return a View for each element of `images`, which is the actual image followed by the reference."""
    arch, ref_arch = (image.arch for image in images)
    if arch != ref_arch:
        raise MalformedError(f"the actual image has architecture {arch}, but the reference has {ref_arch}")
    decoder = x86_64 if arch == "x86_64" else arm if arch == "arm" else arm64
    symbols, ref_symbols = map(collect_defined_symbols, images)
    # Exception tables are numbered within each object, so the names depend on which weak definition prevails.
    shared_names = {name for name in symbols if name in ref_symbols and not name.startswith("GCC_except_table")}
    symbolic_targets = SymbolicTargets()
    return [
        View(images[0], decoder, symbols, shared_names, symbolic_targets, is_reference=False),
        View(images[1], decoder, ref_symbols, shared_names, symbolic_targets, is_reference=True),
    ]


def _add_kind(kind, messages):
    return ((kind, message) for message in messages)


def _compare_images(actual_image, reference_image, ignored_kinds, input_paths, is_strict):
    """Yield (kind, message) for each difference, and for each format violation in `actual_image`."""
    actual, reference = create_views([actual_image, reference_image])
    inputs = InputObjects(input_paths, actual_image.arch)
    yield from _add_kind("signature", validation.validate_signature(actual_image))
    yield from _add_kind("layout", validation.validate_layout(actual))
    yield from _add_kind("symbols", validation.validate_symbol_table(actual))
    yield from _add_kind("imports", validation.validate_lazy_binding(actual))
    for kind, read_properties in (PROPERTY_READERS | (STRICT_PROPERTY_READERS if is_strict else {})).items():
        if kind not in ignored_kinds:
            messages = _compare_properties(Counter(read_properties(actual)), Counter(read_properties(reference)))
            yield from ((kind, message) for message in messages if not _is_dead_stub_selector(message, inputs))

    pairing = Pairing(actual, reference, inputs)
    yield from _add_kind("header", tables.compare_entry_points(pairing))
    yield from _add_kind("exports", tables.compare_exports(pairing))
    yield from _add_kind("initializers", tables.compare_initializers(pairing))
    yield from _compare_contents(pairing, inputs)
    yield from _add_kind("function-starts", tables.compare_function_starts(pairing))
    yield from _add_kind("data-in-code", tables.compare_data_in_code(pairing))
    if is_strict:
        yield from _add_kind("padding", loading.check_header_padding(actual_image, reference_image))
        yield from _add_kind("alignment", loading.compare_alignments(pairing, inputs))


def _compare_properties(counts, ref_counts):
    """Return a message for each property that only one image has, sorted so that similar properties are adjacent."""
    unmatched_properties = [(text, "actual image") for text in counts - ref_counts]
    unmatched_properties += [(text, "reference") for text in ref_counts - counts]
    return [f"only the {image_name} has {text}" for text, image_name in sorted(unmatched_properties)]


def _is_dead_stub_selector(message, inputs):
    """Return whether `message` reports the name of a selector that ld64.lld retains although its stub is dead.

    Ignoring it is safe, because the selector of each live call is compared at the call site.
    """
    match = re.fullmatch(r"only the reference has b'(.*)' in __TEXT,__objc_methname", message)
    return match and inputs.has_symbol_name(f"_objc_msgSend${match[1]}")


def _compare_contents(pairing, inputs):
    """Yield (kind, message) for each difference in code, data and unwind information.

    All references are followed before each heuristic pairing step, and the most reliable heuristic runs first.
    """
    contents, unwind = ContentComparator(pairing, inputs), UnwindComparator(pairing, inputs)

    def process_worklist():
        while pairing.worklist:
            contents.compare_queued_pairs()
            unwind.compare_new_functions()
            if not pairing.worklist:
                contents.requeue_differing_pairs()

    process_worklist()
    for is_code in (True, False):
        pairing.pair_remaining_duplicate_names(is_code)
        process_worklist()
    pairing.pair_remaining_sections()
    process_worklist()
    yield from unwind.differences
    for pair in sorted(contents.differences):
        yield from contents.differences[pair]
