"""Tests atoms with so many symbols that a pass which is quadratic in their number exceeds the timeout of the link."""

from testkit.apple_ld64.links import LinkedImage
from testkit.project import Project
from testkit.structure.properties import N_FUN

# Each input takes billions of steps in quadratic time, and a fraction of a second in linear time.
SYMBOL_COUNT = 150_000
LINK_TIMEOUT_SECONDS = 20


def test_each_of_many_aliases_gets_the_size_of_the_function_in_the_debug_map(tmp_path):
    project = Project(tmp_path)
    labels = "".join(f"_alias{index}:\n" for index in range(SYMBOL_COUNT))
    source = f".globl _main\n_main: nop\n{labels}nop\nnop\n_last: nop\nnop\nret\n_end:\n_end_alias:"
    aliases_object = project.compile("aliases.s", source, "-g")
    symbols = LinkedImage(project.link(aliases_object, timeout=LINK_TIMEOUT_SECONDS).output_path).symbols
    stabs = [symbol for symbol in symbols if symbol.type == N_FUN]
    sizes = {start.name: end.value for start, end in zip(stabs[::2], stabs[1::2], strict=True)}
    expected_sizes = {f"_alias{index}": 8 for index in range(SYMBOL_COUNT)}
    assert sizes == {"_main": 4, **expected_sizes, "_last": 12, "_end": 0, "_end_alias": 0}


def test_pointers_into_an_unsplit_section_of_many_functions_get_their_thumb_bits(tmp_path):
    project = Project(tmp_path, "armv7")
    code = "".join(
        f".thumb\n.thumb_func _f{index}\n_f{index}: nop\nbx lr\n" if index % 3 else f".arm\n_f{index}: bx lr\n"
        for index in range(SYMBOL_COUNT)
    )
    pointers = "".join(f".long _f{index}\n" for index in range(SYMBOL_COUNT))
    functions_object = project.compile("functions.s", f".syntax unified\n{code}.data\n_table:\n{pointers}")
    image = LinkedImage(project.link("-dylib", functions_object, timeout=LINK_TIMEOUT_SECONDS).output_path)
    first_function, table = (image.definitions[name][0].value for name in ("_f0", "_table"))
    values = [image.read_integer(table + 4 * index) for index in range(SYMBOL_COUNT)]
    assert values == [first_function + 4 * index + bool(index % 3) for index in range(SYMBOL_COUNT)]
