"""Merges the objects' __objc_imageinfo sections into one, whose flags describe the whole image to the runtime."""

from struct import Struct

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_live_atoms, select_sections
from probelink.linker.model.tables import FOLDED
from probelink.linker.sections import add_synthetic_section, find_section_kinds, get_or_create_output_section
from probelink.linker.synthetic import add_atom_with_data
lazy from probelink.linker.model.ids import AtomId, ObjectId

IMAGE_INFO = Struct("<2I")  # version, flags
IMAGE_INFO_P2ALIGN = 2
SIGNED_CLASS_RO = 0x10
HAS_CATEGORY_CLASS_PROPERTIES = 0x40
SWIFT_ABI_VERSION_MASK = 0xFF00
SWIFT_ABI_VERSION_SHIFT = 8
SWIFT_LANGUAGE_VERSION_MASK = 0xFFFF_0000


@timed_pass
def merge_objc_image_info(ctx: LinkContext) -> None:
    """Add the merged __objc_imageinfo, if any object has one. Like ld64, keep the oldest Swift language version."""
    object_flags = read_image_info_flags(ctx)
    redirect_input_atoms(ctx, add_merged_atom(ctx, object_flags) if object_flags else 0)


def add_merged_atom(ctx: LinkContext, object_flags: dict[ObjectId, int]) -> AtomId:
    distinct_flags = set(object_flags.values())
    merged_flags = merge_swift_abi_versions(ctx, object_flags)
    merged_flags |= min({flags & SWIFT_LANGUAGE_VERSION_MASK for flags in distinct_flags} - {0}, default=0)
    if has_signed_class_ro(ctx, object_flags):
        merged_flags |= SIGNED_CLASS_RO
    if has_category_class_properties(ctx, object_flags):
        merged_flags |= HAS_CATEGORY_CLASS_PROPERTIES
    section = add_synthetic_section(ctx, "__DATA", "__objc_imageinfo", macho.S_REGULAR)
    return add_atom_with_data(ctx, section, IMAGE_INFO.pack(0, merged_flags), IMAGE_INFO_P2ALIGN)


def redirect_input_atoms(ctx: LinkContext, merged_atom: AtomId) -> None:
    """Fold the image information of each object into `merged_atom`. Any other content of its section is plain data."""
    atoms, sections = ctx.tables.atoms, ctx.tables.sections
    for atom in select_live_atoms(ctx.tables, find_section_kinds(ctx, "__objc_imageinfo")):
        is_first = atom == sections.first_atom[atoms.section[atom]]
        if merged_atom and is_first and atoms.size[atom] == IMAGE_INFO.size and atom != merged_atom:
            atoms.state[atom], atoms.replacement[atom] = FOLDED, merged_atom
        elif atom != merged_atom:
            atoms.output_section[atom] = get_or_create_output_section(ctx, "__DATA", "__data", macho.S_REGULAR).index


def read_image_info_flags(ctx: LinkContext) -> dict[ObjectId, int]:
    """Return the flags of each object that has an __objc_imageinfo section. Like ld64, skip an unreadable section."""
    sections, object_flags = ctx.tables.sections, {}
    for section in select_sections(ctx.tables, find_section_kinds(ctx, "__objc_imageinfo")):
        obj, data_offset = sections.object[section], sections.data_offset[section]
        content_size = sections.size[section] if data_offset else 0
        if content_size < IMAGE_INFO.size:
            cause = f"it has {content_size} bytes in the file, expected at least {IMAGE_INFO.size}"
        else:
            version, flags = IMAGE_INFO.unpack_from(ctx.input_space.view, data_offset)
            if not version:
                object_flags[obj] = flags
                continue
            cause = f"it has version {version}, expected 0"
        ctx.warn(f"{ctx.get_object_name(obj)}: ignoring __objc_imageinfo: {cause}")
    return object_flags


def merge_swift_abi_versions(ctx: LinkContext, object_flags: dict[ObjectId, int]) -> int:
    """Return the Swift ABI version bits, which must be equal in all objects that set them, or 0 if none does."""
    objects_by_version = {flags & SWIFT_ABI_VERSION_MASK: obj for obj, flags in object_flags.items()}
    objects_by_version.pop(0, None)
    if len(objects_by_version) > 1:
        descriptions = [
            f"{ctx.get_object_name(obj)} (version {version_bits >> SWIFT_ABI_VERSION_SHIFT})"
            for version_bits, obj in objects_by_version.items()
        ]
        raise ProbelinkError(f"{' and '.join(descriptions)} have different Swift ABI versions")
    return next(iter(objects_by_version), 0)


def has_signed_class_ro(ctx: LinkContext, object_flags: dict[ObjectId, int]) -> bool:
    """Return whether every object signs its pointers to class_ro_t. The runtime enforces the signatures only then."""
    objects_by_flag = {flags & SIGNED_CLASS_RO: obj for obj, flags in reversed(object_flags.items())}
    if len(objects_by_flag) > 1:
        signing_name, other_name = map(ctx.get_object_name, (objects_by_flag[SIGNED_CLASS_RO], objects_by_flag[0]))
        message = f"{signing_name} was built with class_ro_t pointer signing, but {other_name} was not"
        if ctx.options.class_ro_mismatch_policy == "error":
            raise ProbelinkError(message)
        ctx.warn(message)
    return 0 not in objects_by_flag


def has_category_class_properties(ctx: LinkContext, object_flags: dict[ObjectId, int]) -> bool:
    """Return whether some object sets HAS_CATEGORY_CLASS_PROPERTIES, and no object with categories clears it.

    The flag tells the runtime that every category_t in the image has the class properties field.
    """
    legacy_objects = {obj for obj, flags in object_flags.items() if not flags & HAS_CATEGORY_CLASS_PROPERTIES}
    if not legacy_objects:
        return True
    if len(legacy_objects) == len(object_flags):
        return False
    category_sections = select_sections(ctx.tables, find_section_kinds(ctx, "__objc_catlist", "__objc_nlcatlist"))
    return not any(ctx.tables.sections.object[section] in legacy_objects for section in category_sections)
