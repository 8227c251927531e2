"""Identifies the relocations that only complete an address which another instruction has begun."""

from probelink.linker.arch.relocations import ARM64_LOAD_OFFSET12, ARM64_PAGE_OFFSET12, ARM_HALF, HALF_HIGH, HALF_THUMB

SECOND_HALF_KINDS = ARM64_PAGE_OFFSET12, ARM64_LOAD_OFFSET12, ARM_HALF | HALF_HIGH, ARM_HALF | HALF_HIGH | HALF_THUMB
