"""Assigns the input sections to the groups of --bp-compression-sort-section."""

from fnmatch import fnmatchcase

from probelink.linker.sections import ARRAY_SECTION_NAMES
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import SectionKindId
lazy from probelink.linker.options.settings import CompressionGroup


def assign_section_kinds(ctx: LinkContext) -> list[tuple[CompressionGroup, set[SectionKindId]]]:
    """Return each group in layout order, with the section kinds for which its glob is the prevailing match.

    As in lld, the lowest explicit match priority prevails, and among equal or absent priorities the last option.
    """
    groups = ctx.options.compression_groups
    groups_by_precedence = groups[::-1]
    groups_by_precedence.sort(key=lambda group: (group.match_priority is None, group.match_priority or 0))
    kinds_by_group: dict[CompressionGroup, set[SectionKindId]] = {group: set() for group in groups}
    for kind, (segment_name, name) in enumerate(ctx.section_names):
        matching_groups = (group for group in groups_by_precedence if fnmatchcase(segment_name + name, group.glob))
        # The order of the Objective-C lists determines the order of +load methods and of categories.
        if kind and name not in ARRAY_SECTION_NAMES and (group := next(matching_groups, None)):
            kinds_by_group[group].add(kind)
    return sorted(kinds_by_group.items(), key=lambda item: (item[0].layout_priority, item[0].glob))
