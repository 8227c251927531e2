"""Divides the writing of the output image into tasks, each of which writes one range of the file."""

lazy from collections.abc import Callable
lazy from typing import BinaryIO

from probelink.errors import FormatError, ProbelinkError
from probelink.formats.macho.constants import VM_PROT_WRITE
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.layout.segments import THREAD_LOCAL_DATA_TYPES
from probelink.linker.linkedit.builder import LinkeditBuilder
from probelink.linker.model.segments import OutputSection
from probelink.linker.write.atom_writer import AtomWriter
from probelink.linker.write.output_file import CHUNK_SIZE, OutputFile
lazy from probelink.columns.types import U8s
lazy from probelink.linker.linkedit.builder import FileRange, Task
lazy from probelink.linker.model.ids import AtomId, AtomIds, RelocId
lazy from probelink.linker.write.optimization_hints import OptimizationHints


@timed_pass
def write_image(
    ctx: LinkContext, linkedit: LinkeditBuilder, hints: OptimizationHints | None, file: BinaryIO, *, is_seekable: bool
) -> None:
    if hints:
        hints.report_invalid_hints()
    output_file = OutputFile(ctx, linkedit, file, is_seekable=is_seekable)
    write_contents(ctx, linkedit, hints, output_file)
    output_file.finish_file()
    ctx.mapped_files.check_unchanged()


def write_contents(
    ctx: LinkContext, linkedit: LinkeditBuilder, hints: OptimizationHints | None, output_file: OutputFile
) -> None:
    """Write the sections and __LINKEDIT, except for the code signature."""
    image = output_file.image
    tasks = linkedit.list_write_tasks(image)
    for section in linkedit.layout.sections:
        if section.render_contents:
            tasks.insert(0, create_render_task(image, section, section.render_contents))
        if not section.is_zerofill:
            tasks += [create_atom_task(ctx, hints, image, section, atoms) for atoms in split_into_batches(section)]
    output_file.run_tasks(tasks, list_deferred_ranges(linkedit))
    linkedit.write_dependent_data(image)


def split_into_batches(section: OutputSection) -> list[AtomIds]:
    """Split the atoms of `section` into batches of equal length whose average size is up to about CHUNK_SIZE."""
    batch_length = len(section.atoms) * CHUNK_SIZE // (section.size + CHUNK_SIZE) + 1
    return [section.atoms[start : start + batch_length] for start in range(0, len(section.atoms), batch_length)]


def list_deferred_ranges(linkedit: LinkeditBuilder) -> list[FileRange]:
    """Return the ranges that `linkedit` writes after the tasks: the symbol tables, and segments with fixup chains."""
    ranges = [linkedit.get_file_range("symbols"), linkedit.get_file_range("indirect symbols")]
    if linkedit.chained_fixups:
        ranges += [
            (segment.file_offset, segment.file_size)
            for segment in linkedit.layout.segments
            if segment.initial_protection & VM_PROT_WRITE or linkedit.ctx.options.read_only_relocs != "error"
        ]
    return ranges


def create_render_task(image: U8s, section: OutputSection, render: Callable[[], bytes]) -> Task:
    def write_section() -> None:
        image[section.file_offset : section.file_offset + section.size] = render()

    return write_section, (section.file_offset, section.size)


def create_atom_task(
    ctx: LinkContext, hints: OptimizationHints | None, image: U8s, section: OutputSection, atoms: AtomIds
) -> Task:
    """Return the task that writes `atoms`, which are consecutive in `section`, and applies their `hints`."""
    slide = section.file_offset - section.address

    def write_atoms() -> None:
        writer = AtomWriter(ctx.tables, image, ctx.header_section.address, find_thread_local_base(ctx))
        try:
            writer.write_atoms(atoms, slide)
        except FormatError as error:
            subject = ctx.format_relocation(writer.current_atom, writer.current_reloc)
            target_note = format_target_object(ctx, writer.current_atom, writer.current_reloc)
            raise ProbelinkError(f"{subject} {error}{target_note}") from None
        if hints and section.is_code:
            hints.apply_to_atoms(image, atoms, slide)

    first_atom, last_atom = atoms[0], atoms[len(atoms) - 1]
    start_address = ctx.tables.atoms.address[first_atom]
    end_address = ctx.tables.atoms.address[last_atom] + ctx.tables.atoms.size[last_atom]
    return write_atoms, (start_address + slide, end_address - start_address)


def format_target_object(ctx: LinkContext, atom: AtomId, reloc: RelocId) -> str:
    """Return a line that names the object of the target of `reloc`, or "" if no other object than `atom`'s has it."""
    referent = ctx.tables.relocs.referent[reloc]
    target_object = ctx.get_atom_object(ctx.tables.symbols.atom[referent] if referent > 0 else -referent)
    is_other_object = target_object not in (0, ctx.get_atom_object(atom))
    return f"\n>>> defined in {ctx.get_object_name(target_object)}" if is_other_object else ""


def find_thread_local_base(ctx: LinkContext) -> int:
    """Return the address of the first thread-local data section in the output, or 0 if there is none."""
    sections = [section for section in ctx.output_sections if section.type in THREAD_LOCAL_DATA_TYPES]
    return min([section.address for section in sections if section.address], default=0)
