"""The interface that each architecture implements."""

from abc import ABC, abstractmethod

lazy from probelink.linker.arch.targets import Target, Template

# The operands of a call stub or a load helper. IMPORT is the imported symbol or its slot, as in `Target.stub_template`.
IMPORT, FLAG, ACTIVATOR, CALLER = range(4)
# The other operands of an activator: dyld's function, and the install name or the Mach-O header that it takes.
FUNCTION, ARGUMENT = 0, 2


class Displacement:
    """Replaces the instruction at `start` with `patch`, a branch whose field is where the instruction's field was."""

    def __init__(self, start: int, patch: bytes, helper: Template | None) -> None:
        self.start, self.patch = start, patch
        self.helper = helper  # None if the instruction is an indirect call, which becomes a call of the call stub


class DeferredCode(ABC):
    branch_kind: int
    page_offset_kinds: tuple[int, ...] = ()  # these complete an address that another instruction has begun to compute
    slot_kinds: dict[int, int]  # maps each relocation kind that can refer to a GOT slot to one that is never relaxed

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def create_activator(self, *, is_lazy: bool) -> Template:
        """Return code that calls `_dyld_lazy_load(&FLAG, ARGUMENT)`, or calls `dlopen(ARGUMENT, 0)` and sets FLAG."""

    @abstractmethod
    def create_call_stub(self, jump: Template) -> Template:
        """Return a call stub that ends in `jump`."""

    @abstractmethod
    def displace_instructions(
        self, code: bytes, entry_offsets: list[int], fields: list[tuple[int, int, int]]
    ) -> list[Displacement | None]:
        """Return a displacement for each of `fields` in `code`, or None if its instruction cannot be moved.

        A field is the offset, the indirection and the addend of a relocation that refers to a slot. `entry_offsets` are
        the offsets of the symbols in `code`, in ascending order.
        """
