"""Groups the categories by class, and reports the methods that a class and its categories define more than once."""

from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.optimize.objc import metadata
from probelink.linker.optimize.objc.metadata import (
    dereference_class_ro_field,
    dereference_field,
    find_pointer_reloc,
    get_location_atom,
    get_location_offset,
    get_pointee,
    make_location,
    read_entry_count,
)
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.model.ids import AtomId


class Category:
    def __init__(self, ctx: LinkContext, catlist_atom: AtomId) -> None:
        tables = ctx.tables
        self.catlist_atom = catlist_atom  # the entry of __objc_catlist that points to the category_t
        self.location = dereference_field(tables, make_location(catlist_atom, 0), 0)
        self.name = read_c_string(ctx, dereference_field(tables, self.location, metadata.CATEGORY_NAME))
        self.class_reloc = find_pointer_reloc(tables, self.location + metadata.CATEGORY_CLASS * tables.word_size)


def read_c_string(ctx: LinkContext, location: int) -> str:
    atoms = ctx.tables.atoms
    atom, offset = get_location_atom(location), get_location_offset(location)
    return ctx.read_string(atoms.data_offset[atom] + offset, atoms.size[atom] - offset).partition("\0")[0]


def group_categories_by_class(ctx: LinkContext) -> list[list[Category]]:
    """Return the categories of each class in the order in which the runtime attaches them.

    The methods of a later category override those of an earlier category.
    """
    tables = ctx.tables
    categories_by_class: dict[object, list[Category]] = {}
    for catlist_atom in select_live_atoms(tables, find_section_kinds(ctx, "__objc_catlist")):
        category = Category(ctx, catlist_atom)
        if reloc := category.class_reloc:
            # A class in another image has no location, so its referent identifies it.
            class_key = get_pointee(tables, reloc) or (tables.relocs.referent[reloc], tables.relocs.addend[reloc])
            categories_by_class.setdefault(class_key, []).append(category)
    return list(categories_by_class.values())


def read_method_names(ctx: LinkContext, list_location: int) -> list[str]:
    tables, field_count = ctx.tables, metadata.METHOD_FIELD_COUNT
    entries_location = list_location + metadata.LIST_HEADER_SIZE
    return [
        read_c_string(ctx, dereference_field(tables, entries_location, index * field_count))
        for index in range(read_entry_count(tables, list_location, field_count))
    ]


@timed_pass
def check_category_conflicts(ctx: LinkContext) -> None:
    """Warn about each method that a class and its categories define more than once."""
    tables = ctx.tables
    for categories in group_categories_by_class(ctx):
        class_location = get_pointee(tables, categories[0].class_reloc)
        metaclass_location = dereference_field(tables, class_location, metadata.CLASS_ISA)
        class_name = read_c_string(ctx, dereference_class_ro_field(tables, class_location, metadata.CLASS_RO_NAME))
        for method_prefix, owner_location, field_index in (
            ("+", metaclass_location, metadata.CATEGORY_CLASS_METHODS),
            ("-", class_location, metadata.CATEGORY_INSTANCE_METHODS),
        ):
            base_methods = dereference_class_ro_field(tables, owner_location, metadata.CLASS_RO_METHODS)
            category_methods = [
                (f"category {category.name}", dereference_field(tables, category.location, field_index))
                for category in categories
            ]
            report_duplicate_methods(ctx, method_prefix, [(f"class {class_name}", base_methods), *category_methods])


def report_duplicate_methods(ctx: LinkContext, method_prefix: str, method_lists: list[tuple[str, int]]) -> None:
    """Warn about each repeated name in `method_lists`, which pairs a class or category with its list's location."""
    first_definitions: dict[str, str] = {}
    for container, list_location in method_lists:
        object_name = ctx.get_object_name(ctx.get_atom_object(get_location_atom(list_location)))
        definition = f"\n>>> defined in {container} from {object_name}"
        for selector in read_method_names(ctx, list_location):
            method_name = method_prefix + selector
            if selector in first_definitions and method_name != "+load":  # the runtime calls every +load
                ctx.warn(
                    f"method '{method_name}' has conflicting definitions:{definition}{first_definitions[selector]}"
                )
            first_definitions.setdefault(selector, definition)
