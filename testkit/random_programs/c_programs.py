"""Generates seeded random C programs that consist of objects, archives and dylibs, and that print a checksum.

The generator computes the expected checksum while it emits the program. A link is therefore checked in two ways: by
the program's output, and by a structural diff against the output of Apple's ld64.
"""

import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

UINT32_MASK = 0xFFFFFFFF
C_TYPES_BY_WIDTH = {8: "unsigned char", 16: "unsigned short", 32: "unsigned", 64: "unsigned long long"}
LINKAGE_SPECIFIERS = {"global": "", "hidden": '__attribute__((visibility("hidden"))) ', "static": "static "}
# All weak definitions have the same alignment, because Apple's ld64 prefers the most aligned definition to the first.
WEAK_ATTRIBUTE = "__attribute__((weak, aligned(16))) "
STRING_LITERALS = ["", "link", "relink", "probe", "probelink", "a string that is long enough to be aligned"]
PRELUDE = """
int printf(const char *, ...);
extern int absent __attribute__((weak_import));
__attribute__((noinline, unused)) static unsigned sum(const char *volatile text) {
  unsigned total = 0;
  while (*text) total += *text++;
  return total;
}
"""
SWITCH_CASE_COUNT = 6  # With this many cases, the compiler emits a jump table.
EXPRESSION_COST_LIMIT = 300  # This limit bounds the run time of nested calls


class Expression(NamedTuple):
    """A C expression. `evaluate` returns its value and applies its side effects to the generator's model."""

    code: str
    evaluate: Callable[[], int]
    cost: int = 1  # an upper bound on the number of expressions that one evaluation executes


@dataclass(eq=False)
class TranslationUnit:
    name: str
    image_index: int
    archive_name: str | None  # None if the object is passed to the linker directly
    compiler_flags: list[str]
    lines: list[str] = field(default_factory=list)
    static_symbol_count: int = 0


@dataclass
class Symbol:
    name: str
    unit: TranslationUnit
    linkage: str
    declaration: str
    # Returns a random expression that references the symbol.
    generate_reference: Callable[[], Expression]
    # Returns the definition of a pointer to the symbol, and an expression that dereferences that pointer. In both,
    # `{0}` is the placeholder for the pointer's name.
    generate_pointer: Callable[[], tuple[str, Expression]] | None = None

    def is_visible_in(self, unit):
        if self.linkage == "static":
            return unit is self.unit
        is_exported = self.linkage != "hidden" and not self.unit.archive_name
        return self.unit.image_index == unit.image_index or (self.unit.image_index < unit.image_index and is_exported)


class CProgram:
    """The program for `seed`. An image can depend on the images with lower indexes; the last one is the executable."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.image_count = self.rng.choice([1, 2, 2, 3])
        self.units = [unit for image_index in range(self.image_count) for unit in self._generate_units(image_index)]
        self.symbols = []
        self._define_symbols()
        for image_index in range(self.image_count):
            self._define_initializers(image_index)
        self.expected_output = self._define_main()
        self.link_options = [self._choose_link_options() for _ in range(self.image_count)]
        self.function_order = [
            f"_{symbol.name}" for symbol in self.symbols if symbol.declaration.endswith("(unsigned);")
        ]
        self.rng.shuffle(self.function_order)

    def _generate_units(self, image_index):
        archive_names = [None, None, f"lib{image_index}a.a", f"lib{image_index}b.a"]
        for unit_index in range(self.rng.randint(1, 4)):
            archive_name = self.rng.choice(archive_names) if unit_index else None
            compiler_flags = [self.rng.choice(["-O0", "-O1", "-O2", "-Os"]), "-fcommon", "-w"]
            compiler_flags += self._choose_subset(["-g", "-fomit-frame-pointer"], 0.3)
            yield TranslationUnit(f"unit{image_index}_{unit_index}", image_index, archive_name, compiler_flags)

    def _define_symbols(self):
        generators = [  # A generator that is listed twice is selected twice as often.
            *(self._define_array, self._define_array, self._define_function, self._define_function),
            *(self._define_pointer, self._define_common_symbol, self._define_weak_symbol),
        ]
        defining_units = self.rng.choices(self.units, k=self.rng.randint(20, 70))
        for unit in sorted(defining_units, key=lambda unit: unit.image_index):
            self.rng.choice(generators)(unit)

    def _choose_subset(self, candidates, probability):
        return [candidate for candidate in candidates if self.rng.random() < probability]

    def _get_direct_units(self, image_index):
        """Return the image's units that are not archive members, which the linker always loads."""
        return [unit for unit in self.units if unit.image_index == image_index and not unit.archive_name]

    def _choose_direct_units(self, image_index):
        """Return a random nonempty subset of the image's direct units."""
        direct_units = self._get_direct_units(image_index)
        return self._choose_subset(direct_units, 0.7) or direct_units

    def _get_visible_symbols(self, unit):
        return [symbol for symbol in self.symbols if symbol.is_visible_in(unit)]

    def _allocate_name(self, unit, linkage):
        if linkage != "static":
            return f"symbol{len(self.symbols)}"
        unit.static_symbol_count += 1
        return f"local{unit.static_symbol_count}"  # static names are deliberately reused across units

    def _declare_symbol(self, unit, symbol):
        if symbol.unit is not unit:
            unit.lines.append(symbol.declaration)

    def _register_array(self, unit, name, linkage, qualifier, bit_width, values):
        """Add a symbol for an array whose contents the list `values` models, and return the C type of its elements."""
        element_type = f"{qualifier}volatile {C_TYPES_BY_WIDTH[bit_width]}"

        def generate_access(lvalue, index):
            if "const" in qualifier or self.rng.random() < 0.6:
                return Expression(lvalue, lambda: values[index])

            def increment_element():
                values[index] = (values[index] + 7) % (1 << bit_width)
                return values[index]

            return Expression(f"({lvalue} += 7)", increment_element)

        def generate_reference():
            index = self.rng.randrange(len(values))
            return generate_access(f"{name}[{index}]", index)

        def generate_pointer():
            # With a displacement of 1, the pointer can point one past the end of the array.
            index, displacement = self.rng.randrange(len(values)), self.rng.randint(0, 1)
            definition = f"{element_type} *volatile {{0}} = {name} + {index + displacement};"
            return definition, generate_access(f"{{0}}[-{displacement}]", index)

        pointer_generator = None if "_Thread_local" in qualifier else generate_pointer
        declaration = f"extern {element_type} {name}[];"
        self.symbols.append(Symbol(name, unit, linkage, declaration, generate_reference, pointer_generator))
        return element_type

    def _register_function(self, unit, name, linkage, compute_result, cost):
        """Add a symbol for a function of one unsigned argument, whose behavior `compute_result` models."""

        def generate_call(callee):
            argument = self.rng.getrandbits(16)
            return Expression(f"{callee}({argument})", lambda: compute_result(argument), cost)

        def generate_pointer():
            return f"unsigned (*volatile {{0}})(unsigned) = {name};", generate_call("{0}")

        declaration = f"unsigned {name}(unsigned);"
        self.symbols.append(Symbol(name, unit, linkage, declaration, lambda: generate_call(name), generate_pointer))

    def _define_array(self, unit):
        linkage, bit_width = self.rng.choice(list(LINKAGE_SPECIFIERS)), self.rng.choice(list(C_TYPES_BY_WIDTH))
        qualifier = self.rng.choice(["", "", "const ", "_Thread_local "])
        name = self._allocate_name(unit, linkage)
        length, is_zero_filled = self.rng.choice([1, 3, 40, 1500]), self.rng.random() < 0.3
        values = [0 if is_zero_filled else self.rng.getrandbits(min(bit_width, 31)) for _ in range(length)]
        element_type = self._register_array(unit, name, linkage, qualifier, bit_width, values)
        alignment = self.rng.choice([8, 8, 16] if qualifier else [8, 8, 16, 256])
        declarator = f"{name}[{length}] __attribute__((aligned({alignment})))"
        initializer = ", ".join(map(str, values))
        unit.lines.append(f"{LINKAGE_SPECIFIERS[linkage]}{element_type} {declarator} = {{{initializer}}};")

    def _define_common_symbol(self, unit):
        """Emit tentative definitions of different sizes in several units. The largest definition prevails."""
        defining_units = self._choose_direct_units(unit.image_index)
        name = self._allocate_name(unit, "global")
        lengths = [self.rng.choice([1, 5, 64, 700]) for _ in defining_units]
        prevailing_unit = defining_units[lengths.index(max(lengths))]
        element_type = self._register_array(prevailing_unit, name, "global", "", 32, [0] * min(lengths))
        for defining_unit, length in zip(defining_units, lengths, strict=True):
            defining_unit.lines.append(f"{element_type} {name}[{length}];")

    def _define_weak_symbol(self, unit):
        """Emit definitions with different values in several units. A strong definition prevails, or else the first."""
        defining_units = self._choose_direct_units(unit.image_index)
        strong_unit = self.rng.choice([None, None, self.rng.choice(defining_units)])
        linkage = self.rng.choice(["global", "hidden"])
        constants = {defining_unit: self.rng.getrandbits(30) for defining_unit in defining_units}
        name = self._allocate_name(unit, linkage)
        prevailing_unit = strong_unit or defining_units[0]
        prevailing_constant = constants[prevailing_unit]
        if self.rng.random() < 0.5:
            element_type = self._register_array(prevailing_unit, name, linkage, "", 32, [prevailing_constant])
            # In a section with other variables, the alignment of a definition would depend on its neighbors.
            template = element_type + ' {}[1] __attribute__((section("__DATA,__weak"))) = {{{}}};'
        else:
            self._register_function(
                prevailing_unit, name, linkage, lambda argument: (argument + prevailing_constant) & UINT32_MASK, 1
            )
            template = "__attribute__((noinline)) unsigned {}(unsigned h) {{ return h + {}u; }}"
        for defining_unit, constant in constants.items():
            attribute = "" if defining_unit is strong_unit else WEAK_ATTRIBUTE
            defining_unit.lines.append(LINKAGE_SPECIFIERS[linkage] + attribute + template.format(name, constant))

    def _define_pointer(self, unit):
        candidates = [symbol for symbol in self._get_visible_symbols(unit) if symbol.generate_pointer]
        if not candidates:
            return
        pointee, linkage = self.rng.choice(candidates), self.rng.choice(list(LINKAGE_SPECIFIERS))
        name = self._allocate_name(unit, linkage)
        definition_template, dereference_template = pointee.generate_pointer()
        definition = definition_template.format(name)
        dereference = dereference_template._replace(code=dereference_template.code.format(name))
        self._declare_symbol(unit, pointee)
        unit.lines.append(LINKAGE_SPECIFIERS[linkage] + definition)
        declaration = f"extern {definition.partition(' = ')[0]};"
        self.symbols.append(Symbol(name, unit, linkage, declaration, lambda: dereference))

    def _generate_expression(self, unit):
        """Return a reference to a symbol visible in `unit`, to a literal, or to an undefined weak import."""
        visible_symbols = self._get_visible_symbols(unit)
        if visible_symbols and self.rng.random() < 0.8:
            symbol = self.rng.choice(visible_symbols)
            if (reference := symbol.generate_reference()).cost < EXPRESSION_COST_LIMIT:
                self._declare_symbol(unit, symbol)
                return reference
        literal, factor = self.rng.choice(STRING_LITERALS), self.rng.choice([1.1, 2.7, 1234.567])
        byte_sum = sum(literal.encode())
        candidates = [
            Expression(f'sum("{literal}")', lambda: byte_sum),
            Expression(f'(int)(sum("{literal}") * {factor})', lambda: int(byte_sum * factor)),
            Expression("(&absent == 0)", lambda: 1),
        ]
        return self.rng.choice(candidates)

    def _define_function(self, unit):
        linkage = self.rng.choice(list(LINKAGE_SPECIFIERS))
        expressions = [self._generate_expression(unit) for _ in range(self.rng.randint(1, 5))]
        cases = [self._generate_expression(unit) for _ in range(self.rng.choice([0, 0, SWITCH_CASE_COUNT]))]

        def compute_result(argument):
            selected_cases = [cases[argument % SWITCH_CASE_COUNT]] if cases else []
            return _update_checksum(argument, expressions + selected_cases)

        name = self._allocate_name(unit, linkage)
        switch_body = " ".join(
            f"case {index}: {_format_checksum_updates([case])} break;" for index, case in enumerate(cases)
        )
        unit.lines.append(
            f"{LINKAGE_SPECIFIERS[linkage]}__attribute__((noinline)) unsigned {name}(unsigned h) {{ "
            f"unsigned which = h % {SWITCH_CASE_COUNT}; {_format_checksum_updates(expressions)} "
            f"switch (which) {{ {switch_body} }} return h; }}"
        )
        cost = 1 + sum(expression.cost for expression in expressions + cases)
        self._register_function(unit, name, linkage, compute_result, cost)

    def _define_initializers(self, image_index):
        """Emit constructors that each update the image's `trace` variable, so that its value depends on their order."""
        direct_units = self._get_direct_units(image_index)
        name, trace_values = f"trace{image_index}", [1]
        element_type = self._register_array(direct_units[0], name, "global", "", 32, trace_values)
        direct_units[0].lines.append(f"{element_type} {name}[1] = {{1}};")
        trace_symbol = self.symbols[-1]
        for unit in direct_units:
            for index in range(self.rng.randint(0, 2)):
                self._declare_symbol(unit, trace_symbol)
                increment = zlib.crc32(f"{unit.name}{index}".encode())
                statement = f"{name}[0] = {name}[0] * 31 + {increment}u;"
                unit.lines.append(f"__attribute__((constructor)) static void start{index}(void) {{ {statement} }}")
                trace_values[0] = (trace_values[0] * 31 + increment) & UINT32_MASK

    def _define_main(self):
        """Emit the `main` function, and return the output that it is expected to print."""
        unit = self._get_direct_units(self.image_count - 1)[0]
        referenced_symbols = [
            symbol
            for symbol in self._get_visible_symbols(unit)
            if symbol.name.startswith("trace") or self.rng.random() < 0.6
        ]
        for symbol in referenced_symbols:
            self._declare_symbol(unit, symbol)
        expressions = [symbol.generate_reference() for symbol in referenced_symbols]
        statements = _format_checksum_updates(expressions)
        unit.lines.append(f'int main(void) {{ unsigned h = 0; {statements} printf("%08x\\n", h); return 0; }}')
        return f"{_update_checksum(0, expressions):08x}\n"

    def _choose_link_options(self):
        candidates = ["-dead_strip", "-all_load", "-order_file order.txt", "-headerpad 0x1000", "-export_dynamic"]
        return [self.rng.choice(["-fixup_chains", "-no_fixup_chains"]), *self._choose_subset(candidates, 0.35)]

    def compile(self, project):
        """Create the program's objects, archives and order file in the directory of `project`."""
        archive_members = {}
        project.write_file("order.txt", "\n".join(self.function_order))
        for unit in self.units:
            object_path = project.compile(f"{unit.name}.c", PRELUDE + "\n".join(unit.lines), *unit.compiler_flags)
            if unit.archive_name:
                archive_members.setdefault(unit.archive_name, []).append(object_path)
        for archive_name, members in archive_members.items():
            project.create_archive(archive_name, *members)

    def iterate_links(self):
        """Yield the file name and the linker arguments of each image. Each image is an input of the later ones."""
        dylib_names = []
        for image_index, options in enumerate(self.link_options):
            units = [unit for unit in self.units if unit.image_index == image_index]
            inputs = dict.fromkeys(unit.archive_name or f"{unit.name}.o" for unit in units)
            if image_index == self.image_count - 1:
                filename = "main"
                output_options = ["-rpath", "@executable_path"]
            else:
                filename = f"lib{image_index}.dylib"
                output_options = ["-dylib", "-install_name", f"@rpath/{filename}"]
            yield filename, [*output_options, *inputs, *dylib_names, "-U", "_absent", *" ".join(options).split()]
            dylib_names.append(filename)


def _format_checksum_updates(expressions):
    """Return the C statements that accumulate `expressions` into the checksum variable `h`."""
    return " ".join(f"h = h * 33 + (unsigned){expression.code};" for expression in expressions)


def _update_checksum(checksum, expressions):
    """Return `checksum` after the statements that `_format_checksum_updates` emits for `expressions`."""
    for expression in expressions:
        checksum = (checksum * 33 + expression.evaluate()) & UINT32_MASK
    return checksum
