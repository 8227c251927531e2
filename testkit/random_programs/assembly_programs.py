"""Generates seeded random links: assembly objects, archives, dylibs and an SDK, and a command line for them."""

from collections import Counter

from testkit import tools
from testkit.packages import fetch_apple_ld64
from testkit.random_programs.assembler import assemble_source
from testkit.random_programs.choices import Choices, Kind, Symbol
from testkit.random_programs.options import choose_options, format_library_options
from testkit.random_programs.sdk import Sdk
from testkit.random_programs.targets import choose_arm64e_target, choose_target
from testkit.random_programs.units import Linkage, Unit

WEAK_LINKAGES = [Linkage.WEAK, Linkage.WEAK, Linkage.WEAK_HIDDEN, Linkage.AUTO_HIDDEN]
ARCHIVE_NAME, DYLIB_NAME, MERGED_OBJECT_NAME = "libstatic.a", "libdynamic.dylib", "merged.o"


class AssemblyProgram:
    """The link for `seed`. The program is not meant to run: its code has only to be relocated."""

    def __init__(self, seed, is_arm64e=False):
        self.choices = choices = Choices(seed)
        self.target = choose_arm64e_target(choices) if is_arm64e else choose_target(choices)
        self.sdk = Sdk(choices, self.target)
        self.output_type = choices.choice(["-execute", "-execute", "-dylib", "-dylib", "-bundle"])
        self.is_zippered = self.target.platform_name == "macos" and not self.target.is_before("macos", 10, 15)
        self.is_zippered &= choices.use_feature("zippered", enabled_fraction=0.1)
        self.direct_units = self._create_units("direct", choices.randint(1, 3))
        has_archive = choices.use_feature("archive", enabled_fraction=0.45)
        self.member_units = self._create_units("member", choices.randint(1, 3) * has_archive)
        self.dylib_units = self._create_units("dynamic", choices.use_feature("dylib", enabled_fraction=0.15))
        self.merged_units = self.direct_units[-2:] * choices.use_feature("ld -r", enabled_fraction=0.25)
        self.merge_options = choices.choose_subset(["-keep_private_externs"], 0.7)
        self.symbols, self.imports = [], list(self.sdk.importable_symbols)
        self._definitions = []  # Each entry is (unit, symbol, linkage). A common symbol has the linkage None.
        self._declare_symbols()
        self._choose_units_without_subsections()
        self.undefined_options = self._declare_undefined_symbols()
        self._emit_units()
        self.arguments = self._build_arguments()

    @property
    def has_auto_hidden_symbol(self):
        return any(linkage == Linkage.AUTO_HIDDEN for _, _, linkage in self._definitions)

    def _create_units(self, prefix, unit_count):
        return [Unit(self.choices, self.target, f"{prefix}{index}") for index in range(unit_count)]

    def _choose_kind(self):
        if self.target.supports_thread_locals and self.choices.use_feature("thread-locals", 0.2):
            return Kind.THREAD_LOCAL
        return self.choices.choice([Kind.FUNCTION, Kind.DATA])

    def _declare_symbols(self):
        choices, units = self.choices, self.direct_units + self.member_units
        self.symbols.append(Symbol(self.target.entry_point_name, Kind.FUNCTION))
        self._definitions.append((units[0], self.symbols[0], Linkage.GLOBAL))
        for unit in self.dylib_units:
            for _ in range(choices.randint(1, 4)):
                kind, is_weak = self._choose_kind(), choices.flip_coin(0.4)
                self.imports.append(Symbol(choices.create_name(f"_dynamic_{kind}"), kind, True, is_weak))
                self._definitions.append((unit, self.imports[-1], Linkage.WEAK if is_weak else Linkage.GLOBAL))
        for unit in units:
            for _ in range(choices.randint(2, 6)):
                self._declare_symbol(unit, units)
            if choices.use_feature("definition of an exported name", 0.7, enabled_fraction=0.2):
                self._declare_override(unit)

    def _declare_symbol(self, unit, units):
        choices, kind = self.choices, self._choose_kind()
        other_units = choices.choose_subset([other for other in units if other is not unit])
        if choices.use_feature("common symbols", 0.3):
            symbol = Symbol(choices.create_name("_common"), Kind.DATA)
            definitions = [(defining_unit, None) for defining_unit in (unit, *other_units)]
            if other_units and choices.flip_coin():
                definitions[-1] = other_units[-1], Linkage.GLOBAL
        elif choices.use_feature("weak definitions", 0.3, enabled_fraction=0.5):
            symbol = Symbol(choices.create_name(f"_weak_{kind}"), kind, is_weak=True)
            definitions = [(defining_unit, choices.choice(WEAK_LINKAGES)) for defining_unit in (unit, *other_units)]
            if other_units and choices.flip_coin(0.2):
                definitions[-1] = other_units[-1], Linkage.GLOBAL
        else:
            symbol = Symbol(choices.create_name(f"_{kind}"), kind)
            definitions = [(unit, choices.choice([Linkage.LOCAL, Linkage.HIDDEN, Linkage.GLOBAL, Linkage.GLOBAL]))]
            if definitions[0][1] == Linkage.LOCAL:
                unit.local_names.add(symbol.name)
                unit.visible_symbols.append(symbol)
            elif (
                other_units
                and not self.merged_units
                and choices.use_feature("duplicate symbols", 0.3, enabled_fraction=0.08)
            ):
                definitions.append((other_units[-1], Linkage.GLOBAL))
        self.symbols += [symbol] * (symbol.name not in unit.local_names)
        self._definitions += [(defining_unit, symbol, linkage) for defining_unit, linkage in definitions]

    def _declare_override(self, unit):
        """Define a name that a library also exports. References still treat it as an import."""
        symbol = self.choices.choice(self.imports)
        if all(
            symbol.name != other.name or other_unit in self.dylib_units for other_unit, other, _ in self._definitions
        ):
            linkage = self.choices.choice([Linkage.GLOBAL, Linkage.WEAK])
            self._definitions.append((unit, symbol._replace(is_weak=linkage == Linkage.WEAK), linkage))

    def _choose_units_without_subsections(self):
        """Skip each unit with a definition that may not prevail, because ld64 cuts those out of their sections."""
        definition_counts = Counter(symbol.name for _, symbol, _ in self._definitions)
        excluded_units = {unit for unit, symbol, _ in self._definitions if definition_counts[symbol.name] > 1}
        if excluded_units.intersection(self.merged_units):
            excluded_units.update(self.merged_units)
        for unit in self.direct_units + self.member_units:
            if unit not in excluded_units and self.choices.use_feature("objects without subsections", 0.6, 0.3):
                unit.has_subsections = False

    def _declare_undefined_symbols(self):
        """Add imports that no library exports, and return the options that allow them. A few links have none."""
        choices = self.choices
        if not choices.use_feature("undefined symbols", enabled_fraction=0.2):
            return []
        symbols = [Symbol(choices.create_name(f"_absent_{kind}"), kind, True) for kind in (Kind.FUNCTION, Kind.DATA)]
        self.imports += symbols
        allowing_options = [argument for symbol in symbols for argument in ("-U", symbol.name)]
        return choices.choice([[], *[allowing_options, ["-undefined", "dynamic_lookup"]] * 3])

    def _emit_units(self):
        choices, units = self.choices, self.direct_units + self.member_units
        defined_names = {symbol.name for unit, symbol, _ in self._definitions if unit in units}
        import_names = [symbol.name for symbol in self.imports if symbol.name not in defined_names]
        weak_import_names = [name for name in import_names if choices.use_feature("weak imports", 0.6)]
        for unit in units:
            unit.visible_symbols += self.symbols + self.imports
            unit.weak_import_names = {
                name for name in weak_import_names if not choices.use_feature("weak and strong imports", 0.3)
            }
        for unit in self.dylib_units:
            unit.visible_symbols += [
                symbol._replace(is_import=False) for other, symbol, _ in self._definitions if other is unit
            ]
            unit.visible_symbols.append(Symbol("_dynamic_helper", Kind.FUNCTION))
            self._definitions.append((unit, unit.visible_symbols[-1], Linkage.HIDDEN))
        choices.shuffle(self._definitions)
        for unit, symbol, linkage in self._definitions:
            if linkage:
                unit.define_symbol(symbol, linkage)
            else:
                unit.define_common_symbol(symbol.name, choices.flip_coin(0.15))
        for unit in units:
            while choices.use_feature("initializers", 0.6):
                unit.add_initializer()
            if choices.use_feature("absolute symbols", 0.5, enabled_fraction=0.1):
                unit.define_absolute_symbol(choices.create_name("_absolute"))

    def _list_object_names(self):
        object_names = [f"{unit.name}.o" for unit in self.direct_units if unit not in self.merged_units]
        return object_names + [MERGED_OBJECT_NAME] * bool(self.merged_units)

    def _build_arguments(self):
        choices = self.choices
        libraries = [["-lSystem"]] + [[DYLIB_NAME]] * len(self.dylib_units)
        if self.member_units:
            prefixes = [[], [], [], [], ["-force_load"], ["-load_hidden"], ["-all_load"]]
            libraries.append([*choices.choice(prefixes), ARCHIVE_NAME])
        choices.shuffle(libraries)
        for library in self.sdk.linked_libraries:
            options = format_library_options(self, library)
            is_auto_linked = options[0].startswith(("-l", "-framework")) and choices.use_feature(
                "auto-linking", 0.5, 0.15
            )
            if is_auto_linked and not library.is_renamed:  # ld64 ignores a request to auto-link a renamed library.
                self.direct_units[0].lines.append(".linker_option " + ", ".join(f'"{option}"' for option in options))
            else:
                libraries.insert(choices.randint(0, len(libraries)), options)
        inputs = [*self._list_object_names(), *(argument for options in libraries for argument in options)]
        return [*self.target.link_options, "-syslibroot", "sdk", *inputs, *choose_options(self)]

    def write_inputs(self, directory):
        """Create the inputs of the link in `directory`, and return the paths of its objects and its archive."""
        target = self.target
        stub_platforms = [target.platform.stub_name, *["maccatalyst"] * self.is_zippered]
        self.sdk.write_stubs(directory / "sdk", [f"{target.arch}-{platform}" for platform in stub_platforms])
        (directory / "order.txt").write_text("".join(f"{symbol.name}\n" for symbol in reversed(self.symbols[::2])))
        for unit in self.direct_units + self.member_units + self.dylib_units:
            source = "\n".join([*unit.lines, ""])
            (directory / f"{unit.name}.s").write_text(source)
            (directory / f"{unit.name}.o").write_bytes(assemble_source(source, target.triple, unit.has_subsections))

        def run_tool(units, *command):
            if units:
                tools.run(*command, *(f"{unit.name}.o" for unit in units), cwd=directory)

        ld64_command = fetch_apple_ld64(), *target.link_options
        dylib_options = "-dylib", "-install_name", f"@rpath/{DYLIB_NAME}", "-syslibroot", "sdk", "-lSystem"
        run_tool(self.dylib_units, *ld64_command, *dylib_options, "-no_fixup_chains", "-o", DYLIB_NAME)
        run_tool(self.merged_units, *ld64_command, "-r", *self.merge_options, "-o", MERGED_OBJECT_NAME)
        run_tool(self.member_units, tools.get_llvm_tool("llvm-ar"), "--format=darwin", "rcs", ARCHIVE_NAME)
        return [directory / name for name in [*self._list_object_names(), *[ARCHIVE_NAME] * bool(self.member_units)]]
