"""Compares the tables that contain addresses: exports, entry point, initializers, function starts and data in code.

Each public function yields one message for each difference.
"""

from itertools import zip_longest

from testkit.structure import dyld
from testkit.structure.image import LC_MAIN, S_INIT_FUNC_OFFSETS, S_MOD_INIT_FUNC_POINTERS
from testkit.structure.view import SIGNING_MASK

INIT_OFFSET_SIZE = 4


def compare_exports(pairing):
    exports, ref_exports = dyld.read_exports(pairing.actual.image), dyld.read_exports(pairing.reference.image)
    yield from (f"only the actual image has {name}" for name in exports if name not in ref_exports)
    for name, (ref_flags, ref_value) in ref_exports.items():
        if name not in exports:
            yield f"only the reference has {name}"
            continue
        flags, value = exports[name]
        if flags != ref_flags:
            yield f"{name} has flags {flags:#x}, reference has {ref_flags:#x}"
        elif not _is_same_export(pairing, name, value, ref_value):
            yield f"{name} is {_format_values(pairing, value, ref_value)}"


def _unify_addresses(pairing, address, ref_address):
    target, ref_target = pairing.actual.resolve_address(address), pairing.reference.resolve_address(ref_address)
    return pairing.unify_targets(target, ref_target)


def _is_same_export(pairing, name, value, ref_value):
    if isinstance(value, str) or isinstance(ref_value, str):
        return value == ref_value
    if name not in pairing.actual.addresses and value:
        # The symbol labels no content, so the only possible check is consistency with the symbol table.
        image = pairing.actual.image
        if symbol_addresses := [symbol.value - image.base for symbol in image.symbols if symbol.name == name]:
            return value in symbol_addresses
    return (value, ref_value) in pairing.pairs or _unify_addresses(pairing, value, ref_value)


def _format_values(pairing, value, ref_value):
    return f"{_format_value(pairing.actual, value)}, reference has {_format_value(pairing.reference, ref_value)}"


def _format_value(view, value):
    """Format `value`, which is an address or already a description."""
    return value if isinstance(value, str) else view.format_target(view.resolve_address(value))


def compare_entry_points(pairing):
    entry_point, stack_size = pairing.actual.image.read_command(LC_MAIN, "<QQ") or (0, 0)
    ref_entry_point, ref_stack_size = pairing.reference.image.read_command(LC_MAIN, "<QQ") or (0, 0)
    if not _unify_addresses(pairing, entry_point, ref_entry_point):
        yield f"the entry point is {_format_values(pairing, entry_point, ref_entry_point)}"
    if stack_size != ref_stack_size:
        yield f"the stack size is {stack_size} bytes, reference has {ref_stack_size}"


def _iterate_initializers(view):
    image = view.image
    for section in image.sections:
        if section.type == S_MOD_INIT_FUNC_POINTERS:
            for address in range(section.start, section.end, image.pointer_size):
                yield view.resolve_pointer(address) & ~SIGNING_MASK  # dyld ignores the signature of an initializer.
        elif section.type == S_INIT_FUNC_OFFSETS:
            for address in range(section.start, section.end, INIT_OFFSET_SIZE):
                yield view.resolve_address(image.read_integer(address, INIT_OFFSET_SIZE))


def compare_initializers(pairing):
    target_pairs = zip_longest(_iterate_initializers(pairing.actual), _iterate_initializers(pairing.reference))
    for index, (target, ref_target) in enumerate(target_pairs):
        if target is None or ref_target is None or not pairing.unify_targets(target, ref_target):
            text = "missing" if target is None else pairing.actual.format_target(target)
            ref_text = "none" if ref_target is None else pairing.reference.format_target(ref_target)
            yield f"initializer {index} is {text}, reference has {ref_text}"


def _compare_code_entries(pairing, collect_entries):
    """Compare the dictionaries from code address to description that `collect_entries(view)` returns for both views."""
    entries, ref_entries = collect_entries(pairing.actual), collect_entries(pairing.reference)
    for text in _find_unmatched_entries(pairing.actual, entries, ref_entries, pairing.pairs):
        yield f"only the actual image has {text}"
    swapped_pairs = ((ref_address, address) for address, ref_address in pairing.pairs)
    for text in _find_unmatched_entries(pairing.reference, ref_entries, entries, swapped_pairs):
        yield f"only the reference has {text}"


def _find_unmatched_entries(view, entries, other_entries, pairs):
    """Yield each of `entries` that follows a paired symbol and has no equal at that offset in `other_entries`."""
    counterparts = {}
    for address, other_address in pairs:
        if address in view.names:
            counterparts.setdefault(address, []).append(other_address)
    for address, description in entries.items():
        label = view.get_label_range(address)[0]
        if label in counterparts and not any(
            other_entries.get(other_label + address - label) == description for other_label in counterparts[label]
        ):
            yield f"{description} at {view.format_target(address)}"


def _collect_function_starts(view):
    mode_bits = view.decoder.MODE_BITS
    return {
        address & ~mode_bits: "a Thumb function start" if address & mode_bits else "a function start"
        for address in view.image.function_starts
        if view.image.find_section_at(address).is_code and address & ~mode_bits in view.names
    }


def compare_function_starts(pairing):
    """Compare the function starts that have a symbol, and check that every function start is in code.

    The other function starts are optional: a linker may list its thunks, and functions whose labels it omits.
    """
    yield from _compare_code_entries(pairing, _collect_function_starts)
    image = pairing.actual.image
    for address in sorted(pairing.actual.function_starts):
        section = image.find_section_at(address)
        if not (section.is_code or section.is_synthetic or image.find_section_at(address - 1).is_code):
            yield f"the function start {address + image.base:#x} is not in a code section"


def _collect_data_in_code(view):
    return {address: f"{size} bytes of kind {kind}" for address, size, kind in view.image.data_in_code}


def compare_data_in_code(pairing):
    return _compare_code_entries(pairing, _collect_data_in_code)
