"""LC_UNIXTHREAD: the initial register state of an executable that does not use dyld or that predates LC_MAIN."""

import struct

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.linker.arch.thread_state import THREAD_STATES
from probelink.linker.context import LinkContext
from probelink.linker.model.segments import Segment

REGISTER_FORMATS = {4: "I", 8: "Q"}
STATE_WORD_SIZE = 4  # the command's count field is in 32-bit words


def get_stack_top(ctx: LinkContext) -> int:
    """Return the initial stack pointer, or 0 if the kernel is to allocate the stack."""
    if not ctx.options.stack_size:
        return 0
    return ctx.options.stack_address or THREAD_STATES[ctx.target.cputype].stack_top


def create_stack_segment(ctx: LinkContext) -> Segment:
    stack_size, stack_top, address_bits = ctx.options.stack_size, get_stack_top(ctx), 8 * ctx.target.word_size
    if not stack_size <= stack_top < 1 << address_bits:
        raise ProbelinkError(
            f"a stack of size {stack_size:#x} cannot end at address {stack_top:#x}: "
            f"it would extend outside the {address_bits}-bit address space"
        )
    segment = Segment("__UNIXSTACK")
    segment.address, segment.size = stack_top - stack_size, stack_size
    segment.initial_protection = segment.max_protection = macho.VM_PROT_READ | macho.VM_PROT_WRITE
    return segment


def encode_thread_state(ctx: LinkContext, entry_address: int) -> bytes:
    """Return the body of LC_UNIXTHREAD: the flavor, the count and the registers."""
    state = THREAD_STATES[ctx.target.cputype]
    registers = [0] * state.register_count
    registers[state.sp_index], registers[state.pc_index] = get_stack_top(ctx), entry_address
    word_count = len(registers) * state.register_size // STATE_WORD_SIZE
    return struct.pack(
        f"<2I{len(registers)}{REGISTER_FORMATS[state.register_size]}", state.flavor, word_count, *registers
    )
