"""Parses a linked image from the output of llvm-objdump, independently of probelink's readers.

llvm-objdump 22 rejects the chains of arm64e, and misreads the names in a DYLD_CHAINED_IMPORT_ADDEND64 table. The
decoder of the structural diff reads the fixups of those images.
"""

import re
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from testkit import tools
from testkit.loader import deferred
from testkit.structure import dyld as fixup_decoder
from testkit.structure import image as raw_image

_HEADER_OPTIONS = ["--private-headers", "--exports-trie"]
_FIXUP_OPTIONS = ["--dyld-info", "--rebase", "--bind", "--lazy-bind", "--weak-bind"]
_DECODER_ERRORS = (
    raw_image.MalformedError,
    struct.error,
    LookupError,
    ValueError,
    StopIteration,
    OverflowError,
    OSError,
)
# llvm-objdump's name for each special ordinal.
_SPECIAL_LIBRARY_NAMES = {0: "this-image", -1: "main-executable", -2: "flat-namespace", -3: "weak"}
_TABLE_HEADING = re.compile(
    r"^(dyld information:|Mach header|Exports trie:|(?:Rebase|Bind|Lazy bind|Weak bind) table:)\n", re.M
)
_ARCHITECTURES = {"X86_64": "x86_64", "ARM64": "arm64", "ARM64_32": "arm64_32", "ARM": "arm"}
_DYLIB_COMMANDS = ("LC_LOAD_DYLIB", "LC_LOAD_WEAK_DYLIB", "LC_REEXPORT_DYLIB", "LC_LOAD_UPWARD_DYLIB")
_COMMANDS_BY_USE_FLAG = {
    deferred.DYLIB_USE_REEXPORT: "LC_REEXPORT_DYLIB",
    deferred.DYLIB_USE_WEAK_LINK: "LC_LOAD_WEAK_DYLIB",
    deferred.DYLIB_USE_UPWARD: "LC_LOAD_UPWARD_DYLIB",
}
_FAT_MAGIC = bytes.fromhex("cafebabe")
_HEX_PATTERN = "0x[0-9A-Fa-f]+"
_SYMBOL_PATTERN = r"(.+?)( \(weak.import\))?"
_SET_SYMBOL_OPCODE_PATTERN = b"([\x40-\x4f])"  # BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM
# Any sequence of BIND_OPCODE_SET_ opcodes. LEB128 operands are matched explicitly, because they can contain any byte.
_SET_OPCODES_PATTERN = rb"(?:[\x20\x60\x70-\x7f][\x80-\xff]*[\x00-\x7f]|[\x10-\x5f])*"
_BIND_OPCODE_DO_BIND = b"\x90"
_BIND_SYMBOL_FLAGS_WEAK_IMPORT = 1


class LoadError(Exception):
    """The kernel or dyld would refuse to load the program."""


class Segment(NamedTuple):
    name: str
    address: int
    size: int
    file_offset: int
    file_size: int
    protection: str
    is_read_only_after_fixups: bool


class Section(NamedTuple):
    name: str
    address: int
    size: int
    type: str


class Bind(NamedTuple):
    address: int
    library: str  # llvm-objdump's short name for a dylib or a special ordinal
    symbol: str
    addend: int = 0
    is_weak_import: bool = False


class Export(NamedTuple):
    address: int = 0
    flags: str = ""
    source_library: str | None = None  # for a re-export, the short name of the dylib that defines the symbol
    source_name: str | None = None  # the symbol's name in `source_library`


@dataclass
class Dependency:
    command: str
    install_name: str
    is_delayed: bool = False

    @property
    def short_name(self):
        """The name of this dylib in llvm-objdump's bind and export tables."""
        base_name = self.install_name.rpartition("/")[2]
        if match := re.fullmatch(r"(.+?)(?:_debug|_profile)?(?:\.[^.])?\.dylib", base_name):
            return re.sub(r"\.[^.]$", "", match[1])
        return base_name if f"{base_name}.framework/" in self.install_name else self.install_name


def _parse_fields(text):
    """Parse the `key value` lines of a load command or section in `text`, removing annotations after the values."""
    pairs = (line.strip().partition(" ") for line in text.splitlines())
    return {key: re.sub(r" \((offset \d+|past end of file)\)$", "", value.strip()) for key, _, value in pairs}


def _run_llvm_tool(tool, *arguments):
    return tools.run(tools.get_llvm_tool(tool), *arguments, check=False)


def _open_if_unsupported_by_objdump(contents):
    """Return the structural diff's Image for `contents` if llvm-objdump cannot decode its fixups, or else None."""
    try:
        image = raw_image.Image(None, contents)
        has_wide_imports = fixup_decoder.read_imports_format(image) == fixup_decoder.DYLD_CHAINED_IMPORT_ADDEND64
    except _DECODER_ERRORS:
        return None  # llvm-objdump reports the cause.
    return image if image.is_arm64e or has_wide_imports else None


class Image:
    """The Mach-O image at `path`, or its slice for `arch` if the file is universal. All addresses are unslid."""

    def __init__(self, path, arch=None):
        self.path = Path(path)
        self.data = self.path.read_bytes()
        self._arch_options = []
        if self.data.startswith(_FAT_MAGIC):
            self._select_slice(arch)
        self._raw_image = _open_if_unsupported_by_objdump(self.data)
        options = [*self._arch_options, *_HEADER_OPTIONS, *([] if self._raw_image else _FIXUP_OPTIONS)]
        process = _run_llvm_tool("llvm-objdump", "--macho", *options, path)
        headings_and_tables = _TABLE_HEADING.split(process.stdout)
        self._tables = dict(zip(headings_and_tables[1::2], headings_and_tables[2::2], strict=True))
        if process.returncode or "Mach header" not in self._tables:
            raise self.create_error(f"malformed image: {process.stderr.strip() or process.stdout.strip()}")
        self._parse_headers()

    def _select_slice(self, arch):
        listing = _run_llvm_tool("llvm-objdump", "--macho", "--universal-headers", self.path).stdout
        if not (match := re.search(rf"^architecture {arch}\n.*?offset (\d+)\s+size (\d+)", listing, re.M | re.S)):
            raise self.create_error(f"the universal file has no slice for architecture {arch}")
        offset, size = map(int, match.groups())
        self.data = self.data[offset : offset + size]
        self._arch_options = [f"--arch={arch}"]

    def _parse_headers(self):
        header_text, *command_texts = re.split(r"^Load command \d+\n", self._tables["Mach header"], flags=re.M)
        magic, cpu_type, self.cpu_subtype, _, self.file_type, _, _, *self.flags = header_text.splitlines()[1].split()
        self.arch = "arm64e" if (cpu_type, self.cpu_subtype) == ("ARM64", "E") else _ARCHITECTURES[cpu_type]
        self.pointer_size = 8 if magic == "MH_MAGIC_64" else 4
        self._commands, self.sections = [], []
        for command_text in command_texts:
            command, *sections = map(_parse_fields, command_text.split("Section\n"))
            self._commands.append(command)
            self.sections += [
                Section(fields["sectname"], int(fields["addr"], 0), int(fields["size"], 0), fields["type"])
                for fields in sections
            ]

    def create_error(self, message):
        return LoadError(f"{self.path}: {message}")

    def get_commands(self, *command_types):
        """Return the fields of each load command whose `cmd` is in `command_types`."""
        return [command for command in self._commands if command["cmd"] in command_types]

    def _parse_table(self, heading, pattern, header_line_count=1):
        """Yield the groups of `pattern` for each row of the table under `heading`. Every row must match."""
        for row in filter(None, self._tables.get(heading, "").splitlines()[header_line_count:]):
            if not (match := re.fullmatch(pattern, row)):
                raise self.create_error(f"unsupported entry in llvm-objdump's table {heading!r}: {row}")
            yield match.groups()

    @cached_property
    def segments(self):
        """The non-empty segments, excluding __PAGEZERO."""
        segments = []
        for fields in self.get_commands("LC_SEGMENT", "LC_SEGMENT_64"):
            extents = [int(fields[key], 0) for key in ("vmaddr", "vmsize", "fileoff", "filesize")]
            segments.append(Segment(fields["segname"], *extents, fields["initprot"], "SG_READ_ONLY" in fields["flags"]))
        return [segment for segment in segments if segment.name != "__PAGEZERO" and segment.size]

    @cached_property
    def base_address(self):
        """The address of the Mach header."""
        for segment in self.segments:
            if segment.file_offset == 0 and segment.file_size:
                return segment.address
        raise self.create_error("no segment maps the Mach header at file offset 0")

    @cached_property
    def dependencies(self):
        dependencies, use_flags = [], deferred.read_dylib_use_flags(self)
        for command in self.get_commands(*_DYLIB_COMMANDS):
            flags = use_flags.get(command["name"], 0)
            kind = next((name for flag, name in _COMMANDS_BY_USE_FLAG.items() if flags & flag), command["cmd"])
            dependencies.append(Dependency(kind, command["name"], bool(flags & deferred.DYLIB_USE_DELAYED_INIT)))
        return dependencies

    @cached_property
    def _library_pattern(self):
        """A pattern for the dylib column. It lists the dependencies' names, because they can contain spaces."""
        short_names = sorted((dependency.short_name for dependency in self.dependencies), reverse=True)
        return "({})".format("|".join([*map(re.escape, short_names), r"\S+"]))

    @cached_property
    def _chained_fixup_rows(self):
        """Each row is (address, rebase target, addend, library, symbol, weak import marker)."""
        rebase_pattern = rf"rebase +({_HEX_PATTERN})"
        bind_pattern = rf"bind +({_HEX_PATTERN}) +{self._library_pattern} +{_SYMBOL_PATTERN}"
        pattern = rf"\S+ +\S+ +({_HEX_PATTERN}) +{_HEX_PATTERN} +(?:{rebase_pattern}|{bind_pattern})"
        return list(self._parse_table("dyld information:", pattern))

    @cached_property
    def _raw_fixups(self):
        """The fixups of `_raw_image`, whose addresses are relative to the Mach header."""
        try:
            return fixup_decoder.read_fixups(self._raw_image)
        except _DECODER_ERRORS as error:
            raise self.create_error(f"malformed fixups: {error}") from None

    @cached_property
    def signing_schemas(self):
        """The SigningSchema of each signed pointer of an arm64e image, keyed by address."""
        schemas = fixup_decoder.read_signing_schemas(self._raw_image, self._raw_fixups)
        return {self.base_address + offset: schema for offset, schema in schemas.items()}

    def _convert_raw_binds(self):
        names = {raw_image.SPECIAL_ORDINAL_NAMES[ordinal]: name for ordinal, name in _SPECIAL_LIBRARY_NAMES.items()}
        names |= {raw[0]: item.short_name for raw, item in zip(self._raw_image.dylibs, self.dependencies, strict=True)}
        for offset, value in self._raw_fixups.items():
            if isinstance(value, fixup_decoder.Import):
                symbol = value.name.encode("latin-1").decode(errors="surrogateescape")
                yield Bind(self.base_address + offset, names[value.library], symbol, value.addend, value.is_weak)

    @cached_property
    def rebases(self):
        """(address, target) for each rebase. The target is None for a classic rebase, whose pointer stores it."""
        if self._raw_image:
            base, fixups = self.base_address, self._raw_fixups
            return [(base + offset, base + value) for offset, value in fixups.items() if isinstance(value, int)]
        classic_rows = self._parse_table("Rebase table:", rf".*? ({_HEX_PATTERN}) +pointer")
        classic_rebases = [(int(address, 0), None) for (address,) in classic_rows]
        chained_rebases = [
            (int(address, 0), int(target, 0)) for address, target, *_ in self._chained_fixup_rows if target
        ]
        return classic_rebases + chained_rebases

    @cached_property
    def binds(self):
        if self._raw_image:
            return list(self._convert_raw_binds())
        pattern = rf".*? ({_HEX_PATTERN}) +pointer +(-?\d+) +{self._library_pattern} +{_SYMBOL_PATTERN}"
        classic_rows = list(self._parse_table("Bind table:", pattern))
        chained_rows = [(address, *fields) for address, target, *fields in self._chained_fixup_rows if not target]
        return [
            Bind(int(address, 0), library, symbol, int(addend, 0), bool(weak_marker))
            for address, addend, library, symbol, weak_marker in classic_rows + chained_rows
        ]

    @cached_property
    def weak_binds(self):
        rows = self._parse_table("Weak bind table:", rf"(?:.*? ({_HEX_PATTERN}) +pointer +(-?\d+)| +strong) +(.+)")
        return [Bind(int(address, 0), "weak", symbol, int(addend)) for address, addend, symbol in rows if address]

    @cached_property
    def lazy_binds(self):
        """The lazy binds, keyed by the opcode offset that the stub helper passes to dyld_stub_binder."""
        binds, entry_offset = {}, 0
        row_pattern = rf".*? ({_HEX_PATTERN}) +{self._library_pattern} +(.+)"
        for command in self.get_commands("LC_DYLD_INFO", "LC_DYLD_INFO_ONLY"):
            opcodes = self.data[int(command["lazy_bind_off"]) :][: int(command["lazy_bind_size"])]
            for address, library, symbol in self._parse_table("Lazy bind table:", row_pattern):
                flags, entry_end = _scan_lazy_bind_entry(opcodes, entry_offset, symbol)
                is_weak_import = bool(flags & _BIND_SYMBOL_FLAGS_WEAK_IMPORT)
                binds[entry_offset] = Bind(int(address, 0), library, symbol, 0, is_weak_import)
                entry_offset = entry_end
        return binds

    @cached_property
    def exports(self):
        """The entries of the export trie, keyed by symbol name."""
        flags_pattern = r"(?: \[([a-z_, -]+|resolver=.*)\])?"
        source_pattern = r"(?: \((?:(.+) )?from (.+)\))?"
        pattern = rf"(?:({_HEX_PATTERN})|\[re-export\]) +(.+?){flags_pattern}{source_pattern}"
        rows = self._parse_table("Exports trie:", pattern, header_line_count=0)
        return {
            name: Export(int(address or "0", 0), flags or "", source_library, source_name or name)
            for address, name, flags, source_name, source_library in rows
        }

    @cached_property
    def symbols(self):
        """(address, name) for each definition in the symbol table, sorted by address."""
        listing = _run_llvm_tool("llvm-nm", "-n", "--defined-only", *self._arch_options, self.path).stdout
        return [(int(address, 16), name) for address, name in re.findall(r"^([0-9a-f]+) [^-aA] (.*)", listing, re.M)]


def _scan_lazy_bind_entry(opcodes, entry_offset, symbol):
    """Return the symbol flags and the end offset of the lazy bind entry for `symbol` at `entry_offset` in `opcodes`.

    llvm-objdump prints neither value. An entry ends with the flags, the symbol name and BIND_OPCODE_DO_BIND.
    """
    name_pattern = re.escape(symbol.encode(errors="surrogateescape")) + b"\0"
    pattern = _SET_SYMBOL_OPCODE_PATTERN + name_pattern + _SET_OPCODES_PATTERN + _BIND_OPCODE_DO_BIND + b"\0*"
    match = re.compile(pattern, re.S).search(opcodes, entry_offset)
    return match[1][0], match.end()
