"""Auto-linking: the libraries and frameworks that objects request in LC_LINKER_OPTION commands."""

import os

from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats.macho import records
from probelink.formats.macho.constants import LC_LINKER_OPTION
from probelink.formats.macho.image import split_commands
from probelink.linker.context import LinkContext
from probelink.linker.options.parser import parse_options
from probelink.linker.options.settings import InputArgument
lazy from probelink.linker.model.ids import ObjectId

LIBRARY_OPTION_PREFIXES = ("-l", "-needed-l", "-weak-l")


def read_linker_options(ctx: LinkContext, obj: ObjectId) -> list[bytes]:
    """Return the strings of each LC_LINKER_OPTION command in `obj`, separated by NUL.

    The null object has the options of -add_linker_option.
    """
    if not obj:
        return [b"\0".join(os.fsencode(option).split(maxsplit=1)) for option in ctx.options.linker_options]
    contents = ctx.get_object_data(obj)
    _, _, _, _, command_count, _, _ = records.MACH_HEADER.unpack_from(contents)
    commands = split_commands(contents[records.HEADER_BASE_SIZE + ctx.target.word_size :], command_count)
    return [
        bytes(body[records.LINKER_OPTION_COUNT_SIZE :]).rstrip(b"\0")
        for command, body in commands
        if command == LC_LINKER_OPTION
    ]


def collect_auto_link_requests(
    ctx: LinkContext, objects: list[ObjectId], seen_linker_options: set[bytes]
) -> list[tuple[InputArgument, ObjectId]]:
    """Return each input that `objects` request, paired with the requesting object.

    Options in `seen_linker_options` are skipped, and the others are added to it. Frameworks precede libraries in the
    result, as in ld64.
    """
    requests = []
    for obj in objects:
        with ErrorContext(ctx.get_object_name(obj)):
            new_options = [option for option in read_linker_options(ctx, obj) if option not in seen_linker_options]
        seen_linker_options.update(new_options)
        for option in new_options:
            for argument in parse_linker_option(ctx, obj, option):
                if argument.name not in ctx.options.ignored_auto_links:
                    requests.append((InputArgument(argument.lookup, argument.name, *argument.load_flags, "auto"), obj))
    return sorted(requests, key=lambda request: (request[0].lookup, request[0].name))


def parse_linker_option(ctx: LinkContext, obj: ObjectId, option: bytes) -> list[InputArgument]:
    """Return the inputs that `option`, from `obj`, names.

    Only library and framework options are accepted, and response files are not expanded. Other options would let an
    object read or write arbitrary files.
    """
    tokens = os.fsdecode(option).split("\0")
    is_framework = tokens[0].endswith("framework")
    if not is_framework and not tokens[0].startswith(LIBRARY_OPTION_PREFIXES):
        raise ProbelinkError(f"{ctx.get_object_name(obj)}: {tokens[0]} is not allowed in LC_LINKER_OPTION")
    token_count = 2 if is_framework else 1
    return parse_options([token.lstrip("@") for token in tokens[:token_count]]).inputs
