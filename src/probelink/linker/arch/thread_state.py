"""The layout of each architecture's register state in LC_UNIXTHREAD."""

from probelink.formats.macho import constants as macho


class ThreadState:
    """A thread state flavor from <mach/*/thread_status.h>, and ld64's default stack address for its architecture."""

    def __init__(
        self, flavor: int, register_size: int, register_count: int, sp_index: int, pc_index: int, stack_top: int
    ) -> None:
        self.flavor, self.register_size, self.register_count = flavor, register_size, register_count
        self.sp_index, self.pc_index, self.stack_top = sp_index, pc_index, stack_top


X86_THREAD_STATE64 = 4
ARM_THREAD_STATE = 1
ARM_THREAD_STATE64 = 6

THREAD_STATES = {
    macho.CPU_TYPE_X86_64: ThreadState(
        X86_THREAD_STATE64, register_size=8, register_count=21, sp_index=7, pc_index=16, stack_top=0x7FFF_5C00_0000
    ),
    macho.CPU_TYPE_ARM64: ThreadState(
        ARM_THREAD_STATE64, register_size=8, register_count=34, sp_index=31, pc_index=32, stack_top=0x1_2000_0000
    ),
    macho.CPU_TYPE_ARM64_32: ThreadState(
        ARM_THREAD_STATE64, register_size=8, register_count=34, sp_index=31, pc_index=32, stack_top=0x1F00_0000
    ),
    macho.CPU_TYPE_ARM: ThreadState(
        ARM_THREAD_STATE, register_size=4, register_count=17, sp_index=13, pc_index=15, stack_top=0x1F00_0000
    ),
}
