"""Checks the CPU subtypes of the loaded objects, and derives the subtype of the output from them."""

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.releases import FALL_2020, get_epoch
from probelink.linker.load.files import format_mismatch, is_arm64e
from probelink.linker.model.tables import FROM_BITCODE
lazy from probelink.linker.arch.targets import Target
lazy from probelink.linker.context import LinkContext

CPU_SUBTYPE_ARM_ALL = 0
ABI_VERSION_SHIFT, ABI_VERSION_MASK = 24, 0x3F


def check_cpu_subtypes(ctx: LinkContext) -> None:
    """Raise ProbelinkError for the first loaded object whose CPU subtype cannot be linked for the target."""
    target, cpusubtypes = ctx.target, memoryview(ctx.tables.objects.cpusubtype)
    distinct_subtypes = dict.fromkeys(map(cpusubtypes.__getitem__, ctx.loaded_objects))
    for cpusubtype in distinct_subtypes:
        if not is_compatible_subtype(target, cpusubtype):
            obj = next(obj for obj in ctx.loaded_objects if cpusubtypes[obj] == cpusubtype)
            message = format_mismatch("architecture", get_subtype_name(target.cputype, cpusubtype), target.name)
            raise ProbelinkError(f"{ctx.get_object_name(obj)}: {message}")


def is_compatible_subtype(target: Target, cpusubtype: int) -> bool:
    """Return whether an object with the cputype of `target` and with `cpusubtype` can be linked for `target`.

    32-bit code for a later processor may use instructions that `target` lacks. armv7k and arm64e have their own ABIs.
    """
    if target.cputype != macho.CPU_TYPE_ARM:
        return is_arm64e(target.cputype, cpusubtype) == target.has_pointer_authentication
    names = target.name, *target.compatible_architectures
    return cpusubtype in (CPU_SUBTYPE_ARM_ALL, *[macho.ARCHITECTURES[name][1] for name in names])


def get_subtype_name(cputype: int, cpusubtype: int) -> str:
    architecture = cputype, cpusubtype & macho.CPU_SUBTYPE_MASK
    names = (name for name, candidate in macho.ARCHITECTURES.items() if candidate == architecture)
    return next(names, f"ARM cpusubtype {cpusubtype}")


def select_output_subtype(ctx: LinkContext) -> int:
    """Return the cpusubtype of the output. On arm64e, it has the ABI version of the first object that states one."""
    options, target = ctx.options, ctx.target
    if not target.has_pointer_authentication:
        return target.cpusubtype
    abi_bits = merge_abi_versions(ctx)
    is_loaded_by_dyld = options.uses_dyld and options.filetype != macho.MH_OBJECT
    predates_abi_versions = 0 < get_epoch(options.platform, options.min_version) < FALL_2020
    return target.cpusubtype | (0 if is_loaded_by_dyld and predates_abi_versions else abi_bits)


def merge_abi_versions(ctx: LinkContext) -> int:
    """Return the high byte of the cpusubtype of the first versioned object, and warn about each object that differs."""
    cpusubtypes = memoryview(ctx.tables.objects.cpusubtype)
    first_object = first_bits = 0
    for obj in ctx.loaded_objects:
        abi_bits = cpusubtypes[obj] & ~macho.CPU_SUBTYPE_MASK
        if not abi_bits & macho.CPU_SUBTYPE_PTRAUTH_ABI:
            if not ctx.tables.objects.flags[obj] & FROM_BITCODE:  # only the compiled form of a module has a version
                ctx.warn(f"{ctx.get_object_name(obj)}: cpusubtype {cpusubtypes[obj]:#x} has no arm64e ABI version")
        elif not first_object:
            first_object, first_bits = obj, abi_bits
        elif abi_bits != first_bits:
            ctx.warn(
                f"{ctx.get_object_name(obj)}: the arm64e ABI is {format_abi_version(abi_bits)}, "
                f"but that of {ctx.get_object_name(first_object)} is {format_abi_version(first_bits)}"
            )
    return first_bits


def format_abi_version(abi_bits: int) -> str:
    domain = "kernel" if abi_bits & macho.CPU_SUBTYPE_PTRAUTH_KERNEL_ABI else "user"
    return f"{domain} version {abi_bits >> ABI_VERSION_SHIFT & ABI_VERSION_MASK}"
