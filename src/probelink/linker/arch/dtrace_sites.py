"""Maps each branch relocation kind to the instructions and relocation values of a DTrace site."""

from probelink.dtrace.sites import ARM, ARM64, THUMB, X86, InstructionSet
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM_BRANCH24,
    CONSTANT32,
    THUMB_BRANCH22,
    X86_64_BRANCH,
    X86_64_BRANCH_ADDEND,
    X86_64_PATCH,
)


class SiteEncoding:
    def __init__(
        self,
        instruction_set: InstructionSet,
        *,
        branch_addend: int = 0,
        patch_kind: int = CONSTANT32,
        island_addend: int = 0,
    ) -> None:
        self.instruction_set = instruction_set
        self.branch_addend = branch_addend  # the addend of a branch to the start of a symbol
        self.patch_kind = patch_kind  # the relocation kind that overwrites the branch with the addend
        self.island_addend = island_addend  # the addend of a branch to an island, which is the Thumb bit or 0


SITE_ENCODINGS = {
    X86_64_BRANCH: SiteEncoding(X86, branch_addend=X86_64_BRANCH_ADDEND, patch_kind=X86_64_PATCH),
    ARM64_BRANCH26: SiteEncoding(ARM64),
    ARM_BRANCH24: SiteEncoding(ARM),
    THUMB_BRANCH22: SiteEncoding(THUMB, island_addend=1),
}
