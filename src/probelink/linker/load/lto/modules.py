"""The bitcode files of a link. Like lld's and ld64's messages, this package calls each of them a module."""

import os

from probelink.errors import FormatError
from probelink.formats.bitcode.container import BitcodeFile
from probelink.formats.bitcode.symtab import read_symbol_table
from probelink.formats.bitcode.triple import get_triple_cputype, get_triple_platform
from probelink.formats.macho import constants as macho
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import ObjectId

APPLE_PRODUCER_PREFIX = b"APPLE"


class TripleMismatchError(FormatError):
    """A well-formed module is for another target."""


class BitcodeModule:
    def __init__(self, ctx: LinkContext, obj: ObjectId) -> None:
        """Read the bitcode of `obj`, or raise FormatError. If it has no usable symbol table, `symbol_table` is None."""
        self.obj, self.name, self.contents = obj, ctx.get_object_name(obj), ctx.get_object_data(obj)
        self.path = find_object_path(ctx, obj)
        try:
            self.file = BitcodeFile(self.contents)
            self.symbol_table = read_symbol_table(self.file)
        except FormatError as error:
            raise FormatError(f"the bitcode is malformed: {error}") from None
        if self.symbol_table and not self.file.triple:  # -fthin-link-bitcode omits these records of the module
            self.file.triple, self.file.section_names = self.symbol_table.triple, self.symbol_table.list_section_names()
        triple = os.fsdecode(self.file.triple)
        if not is_compatible_triple(ctx, triple):
            raise TripleMismatchError(
                f"bitcode triple {triple!r} is incompatible with the target {ctx.target.name} Mach-O"
            )
        self.platform, _ = get_triple_platform(triple)
        # The triple of a zippered module names only macOS, so only its compiled code shows whether it is compatible.
        if (self.platform, ctx.options.platform) == (macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST):
            self.platform = 0
        self.identifier = self.path or f"{self.name}{get_member_offset(ctx, obj)}"  # members can share a name

    def is_from_apple_compiler(self) -> bool:
        return bool(self.symbol_table and self.symbol_table.producer.startswith(APPLE_PRODUCER_PREFIX))


def is_compatible_triple(ctx: LinkContext, triple: str) -> bool:
    has_same_abi = triple.startswith("arm64e-") == ctx.target.has_pointer_authentication
    return get_triple_cputype(triple) == ctx.target.cputype and (has_same_abi or ctx.options.allow_subtype_mismatches)


def find_object_path(ctx: LinkContext, obj: ObjectId) -> str:
    """Return the path of the file that holds `obj`, or "" if `obj` is stored in an archive."""
    file = ctx.files[ctx.tables.objects.file_index[obj]]
    if file.archive is None:
        return file.path
    if not file.archive.is_thin:
        return ""
    member_name = os.fsdecode(file.archive.get_member_name(ctx.tables.objects.member_index[obj]))
    return os.path.join(os.path.dirname(file.path), member_name)


def get_member_offset(ctx: LinkContext, obj: ObjectId) -> int:
    objects = ctx.tables.objects
    return objects.start[obj] - ctx.files[objects.file_index[obj]].start
