"""Generates branch samples without branch recording hardware, by converting a qemu trace to `perf script` text."""

import os
import re
import subprocess
from collections import deque
from typing import NamedTuple
lazy from collections.abc import Iterable, Iterator, Sequence
lazy from pathlib import Path

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

BRANCH_STACK_DEPTH = 32
CALL_STACK_DEPTH = 127  # This is perf's default maximum stack depth.
PAGE_SIZE = 0x1000
EMULATOR_COMMANDS = {"EM_X86_64": ["qemu-x86_64"], "EM_AARCH64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}

INSTRUCTION_LINE = re.compile(
    r"0x(?P<address>[0-9a-f]+): +(?P<encoding>(?:[0-9a-f]{2} |[0-9a-f]{8} )+) *"
    r"(?:(?:notrack|bnd|repz?) )?(?P<mnemonic>\S*)"
)
OPENAT_CALL = re.compile(r'openat\(-?\d+,"(.*)"')
EXECUTABLE_MMAP_CALL = re.compile(r"mmap\((0x\w+),(\d+),PROT_EXEC[^,]*,[^,]*MAP_FIXED[^,]*,\d+,(\w+)\)")
BRANCH_MNEMONICS = {
    "call": re.compile(r"callq?|blr?"),
    "return": re.compile(r"retq?"),
    "jump": re.compile(r"jmpq?|br?"),
    "conditional": re.compile(r"j\w+|loop\w*|b\.\w+|[ct]bn?z"),
}


class TranslationBlock(NamedTuple):
    start_address: int
    last_instruction_address: int
    end_address: int
    branch_kind: str  # The BRANCH_MNEMONICS key of the last instruction, or "" if it is not a branch.


def align_to_page(size: int) -> int:
    return size + -size % PAGE_SIZE


def format_mmap_event(address: int, size: int, offset: int, path: object, pid: int = 1) -> str:
    return f"PERF_RECORD_MMAP2 {pid}/{pid}: [{address:#x}({size:#x}) @ {offset:#x} 00:00 0 0]: r-xp {path}\n"


def format_program_mmap_event(program: Path, code_address: int) -> str:
    """Return the mmap event for the executable segment of `program`, which qemu loaded at `code_address`."""
    with open(program, "rb") as file:
        segments = ELFFile(file).iter_segments("PT_LOAD")
        segment = next(segment for segment in segments if segment["p_flags"] & P_FLAGS.PF_X)
    page_offset = code_address % PAGE_SIZE
    size = align_to_page(segment["p_memsz"] + page_offset)
    return format_mmap_event(code_address - page_offset, size, segment["p_offset"] - page_offset, program)


def read_translation_block(log: Iterator[str]) -> TranslationBlock:
    """Parse the disassembly of one block from `log`, up to the next empty line."""
    lines = [INSTRUCTION_LINE.match(line.rstrip() + " ") for line in iter(lambda: next(log), "\n")]
    # The encoding of a long instruction continues on a second line, which has no mnemonic.
    last_instruction = next(line for line in reversed(lines) if line["mnemonic"])
    end_address = int(lines[-1]["address"], 16) + len(lines[-1]["encoding"].replace(" ", "")) // 2
    kinds = (kind for kind, pattern in BRANCH_MNEMONICS.items() if pattern.fullmatch(last_instruction["mnemonic"]))
    return TranslationBlock(
        int(lines[0]["address"], 16), int(last_instruction["address"], 16), end_address, next(kinds, "")
    )


def parse_trace(program: Path, log: Iterator[str]) -> Iterator[TranslationBlock | str]:
    """Yield each executed block, and an mmap event for each executable mapping, in the order of qemu's `log`."""
    blocks, last_opened_path = {}, ""
    for line in log:
        if line.startswith("Trace"):
            yield blocks[line.split("/", 2)[1]]
        elif line.startswith("IN:"):
            block = read_translation_block(log)
            blocks[f"{block.start_address:016x}"] = block
        elif line.startswith("start_code"):
            yield format_program_mmap_event(program, int(line.split()[1], 16))
        elif match := OPENAT_CALL.search(line):
            last_opened_path = match[1]
        elif match := EXECUTABLE_MMAP_CALL.search(line):
            yield format_mmap_event(int(match[1], 16), align_to_page(int(match[2])), int(match[3], 0), last_opened_path)


def format_sample(frames: Iterable[int], branches: Iterable[tuple[int, int]]) -> str:
    frame_lines = "".join(f"\t{address:16x}\n" for address in frames)
    branch_records = "".join(f" {source:#x}/{target:#x}/P/-/-/0 " for source, target in branches)
    return f"\n{frame_lines}{branch_records}\n"


def generate_script(trace: Iterable[TranslationBlock | str], period: int) -> Iterator[str]:
    """Yield the mmap events in `trace`, and a sample with a call stack after every `period` taken branches."""
    branches, return_addresses, taken_count = deque(maxlen=BRANCH_STACK_DEPTH), [], 0
    previous_block = TranslationBlock(0, 0, 0, "")
    for event in trace:
        if isinstance(event, str):
            yield event
            continue
        _, source, fall_through_address, kind = previous_block
        previous_block, target = event, event.start_address
        if not kind or (kind == "conditional" and target == fall_through_address):
            continue
        branches.appendleft((source, target))
        if kind == "call":
            return_addresses.append(fall_through_address)
        # After longjmp or an exception, a return pops several frames.
        while kind == "return" and return_addresses and return_addresses.pop() != target:
            pass
        taken_count += 1
        if taken_count % period == 0:
            yield format_sample([target, *return_addresses[:-CALL_STACK_DEPTH:-1]], branches)


def record_branch_samples(command: Sequence[str | Path], output_path: Path, period: int) -> None:
    """Run `command` under qemu, and write a sample to `output_path` after every `period` taken branches.

    The format is that of `perf script --show-mmap-events -F ip,brstack` after `perf record -g -b`.
    """
    program = Path(command[0])
    with open(program, "rb") as file:
        emulator = EMULATOR_COMMANDS[ELFFile(file)["e_machine"]]
    read_fd, write_fd = os.pipe()
    log_options = ["-d", "in_asm,exec,nochain,page,strace", "-D", f"/dev/fd/{write_fd}"]
    with subprocess.Popen([*emulator, *log_options, *command], pass_fds=[write_fd], stdout=subprocess.DEVNULL) as qemu:
        os.close(write_fd)
        with open(read_fd, errors="replace") as log, open(output_path, "w") as output_file:
            output_file.writelines(generate_script(parse_trace(program, log), period))
    if qemu.returncode:
        raise subprocess.CalledProcessError(qemu.returncode, qemu.args)


def remove_call_stacks(script_path: Path, output_path: Path) -> None:
    """Copy the samples in `script_path` to `output_path` in the format of `perf record -b` without `-g`."""
    with open(script_path) as lines, open(output_path, "w") as output_file:
        leaf_address = ""
        for line in lines:
            if line.startswith("\t"):
                leaf_address = leaf_address or " " + line[1:-1]
            elif line != "\n":
                output_file.write(leaf_address + line)
                leaf_address = ""
