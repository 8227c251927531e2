"""Interprets `$ld$` directives: exports whose names describe how a library differs in other OS versions."""

import os

from probelink.errors import FormatError
from probelink.formats.macho.versions import parse_version
lazy from probelink.formats.macho.interface import DylibInterface
lazy from probelink.linker.context import LinkContext

DIRECTIVE_PREFIX = b"$ld$"
PREVIOUS_FIELD_COUNT = 6  # the number of fields in a `$ld$previous` directive
PATCH_VERSION_BITS = 8
# CoreGraphics takes this install name for old targets, but has no directive for the matching compatibility version.
APPLICATION_SERVICES = "/System/Library/Frameworks/ApplicationServices.framework/Versions/A/ApplicationServices"
APPLICATION_SERVICES_VERSION = parse_version("1")

type PreviousLibrary = tuple[str, int]  # an install name, and a version or 0


class Directives:
    """The combined effect of the directives of one library on the deployment target of the link."""

    def __init__(self, ctx: LinkContext, path: str, interface: DylibInterface) -> None:
        self.options = ctx.options
        self.install_name, self.compatibility_version = interface.install_name, interface.compatibility_version
        self.hidden_names: set[bytes] = set()  # these are also hidden in the libraries that this one re-exports
        self.added_names: list[bytes] = []
        self.moved_names: dict[bytes, PreviousLibrary] = {}
        self.versions: dict[bytes, int] = {}  # a library has thousands of directives, but few distinct versions
        # `$ld$previous` comes last, so that it overrides the older kinds of directive.
        for directive in sorted(list_directives(interface), key=lambda directive: directive.startswith(b"previous")):
            try:
                self.apply_directive(directive)
            except FormatError as error:
                ctx.warn(f"{path}: ignoring the directive {os.fsdecode(DIRECTIVE_PREFIX + directive)}: {error}")

    def read_version(self, text: bytes) -> int:
        if text not in self.versions:
            self.versions[text] = parse_version(os.fsdecode(text))
        return self.versions[text]

    def apply_directive(self, directive: bytes) -> None:
        """Apply `directive`, which is ACTION$osVERSION$OPERAND. Without a version, it applies to every target."""
        action, _, operand = directive.partition(b"$")
        if action == b"previous":
            self.apply_previous_directive(operand)
            return
        if operand.startswith(b"os"):
            version, _, operand = operand[2:].partition(b"$")
            if (self.read_version(version) ^ self.options.min_version) >> PATCH_VERSION_BITS:
                return
        if not operand:
            raise FormatError("its operand is empty")
        if action == b"hide" or (action == b"weak" and self.options.no_weak_imports):
            self.hidden_names.add(operand)
        elif action == b"add":
            self.added_names.append(operand)
        elif action == b"install_name":
            self.install_name = os.fsdecode(operand)
            if self.install_name == APPLICATION_SERVICES:
                self.compatibility_version = APPLICATION_SERVICES_VERSION
        elif action == b"compatibility_version":
            self.compatibility_version = self.read_version(operand)

    def apply_previous_directive(self, fields: bytes) -> None:
        """Apply a `$ld$previous` directive, whose `fields` are INSTALL_NAME$VERSION$PLATFORM$START$END$SYMBOL$.

        In OS versions from START up to END, SYMBOL was in the dylib INSTALL_NAME. If SYMBOL is empty, the whole
        library had that install name.
        """
        values = fields.split(b"$", PREVIOUS_FIELD_COUNT - 1)
        values += [b""] * (PREVIOUS_FIELD_COUNT - len(values))
        install_name, version_text, platform, start_version, end_version, symbol_name = values
        if platform != b"%d" % self.options.platform:
            return
        first_version, end = self.read_version(start_version), self.read_version(end_version)
        if not first_version <= self.options.min_version < end:
            return
        if not install_name:
            raise FormatError("its install name is empty")
        version = self.read_version(version_text) if version_text else 0
        if symbol_name := symbol_name.removesuffix(b"$"):
            self.moved_names[symbol_name] = os.fsdecode(install_name), version
        else:
            self.install_name = os.fsdecode(install_name)
            if version_text:
                self.compatibility_version = version


def list_directives(interface: DylibInterface) -> list[bytes]:
    """Return the directives among the exports of `interface`, without DIRECTIVE_PREFIX."""
    return [
        remainder.partition(b"\0")[0]
        for names in (interface.exports, interface.weak_exports)
        if b"$" in names  # the search for one byte is much faster
        for remainder in (b"\0" + names).split(b"\0" + DIRECTIVE_PREFIX)[1:]
    ]
