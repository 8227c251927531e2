"""Runs a 32-bit program (ARM, Thumb or arm64_32) under Unicorn, with a minimal libSystem implemented in Python."""

import signal
import subprocess
from typing import NamedTuple

import unicorn
from unicorn import arm64_const, arm_const

from testkit.loader.memory import IMAGE_GAP, PAGE_SIZE, align_up, parse_protection
from testkit.loader.minimal_libc import MinimalLibc, ProgramExit

_WORD_SIZE = 4
# Each libSystem function is one return instruction in this region, with a code hook that calls the implementation.
_STUBS_ADDRESS, _STUBS_SIZE = 0x7000_0000, PAGE_SIZE
_SENTINEL_RETURN_ADDRESS = _STUBS_ADDRESS + _STUBS_SIZE - _WORD_SIZE  # Emulation stops at this address.
_HEAP_ADDRESS, _HEAP_SIZE = 0x7100_0000, 64 << 20
_STACK_ADDRESS, _STACK_SIZE = 0x7800_0000, 8 << 20
_FPEXC_ENABLE = 1 << 30


class _Processor(NamedTuple):
    """Unicorn's identifiers for an architecture and its registers."""

    unicorn_arch: int
    unicorn_mode: int
    argument_registers: list[int]
    stack_pointer: int
    link_register: int
    program_counter: int
    return_instruction: bytes


_PROCESSORS = {
    "arm": _Processor(
        unicorn_arch=unicorn.UC_ARCH_ARM,
        unicorn_mode=unicorn.UC_MODE_ARM,
        argument_registers=[arm_const.UC_ARM_REG_R0 + index for index in range(4)],
        stack_pointer=arm_const.UC_ARM_REG_SP,
        link_register=arm_const.UC_ARM_REG_LR,
        program_counter=arm_const.UC_ARM_REG_PC,
        return_instruction=bytes.fromhex("1eff2fe1"),  # bx lr
    ),
    "arm64_32": _Processor(
        unicorn_arch=unicorn.UC_ARCH_ARM64,
        unicorn_mode=unicorn.UC_MODE_ARM,
        argument_registers=[arm64_const.UC_ARM64_REG_X0 + index for index in range(8)],
        stack_pointer=arm64_const.UC_ARM64_REG_SP,
        link_register=arm64_const.UC_ARM64_REG_LR,
        program_counter=arm64_const.UC_ARM64_REG_PC,
        return_instruction=bytes.fromhex("c0035fd6"),  # ret
    ),
}


class ArgumentReader:
    """Reads the arguments of a libSystem call in order: first from `register_values`, then from the stack."""

    def __init__(self, machine, register_values, stack_address):
        self._machine = machine
        self._register_values = register_values
        self._stack_address = stack_address

    def read_word(self):
        if self._register_values:
            return self._register_values.pop(0) % 2**32
        self._stack_address += _WORD_SIZE
        return self._machine.read_word(self._stack_address - _WORD_SIZE)

    def start_variadic_arguments(self):
        """Skip the remaining registers on arm64_32, which passes all variadic arguments on the stack."""
        if self._machine.arch == "arm64_32":
            self._register_values = []

    def read_variadic_doubleword(self):
        if self._machine.aligns_doublewords:
            del self._register_values[: len(self._register_values) % 2]
            if not self._register_values:
                self._stack_address = align_up(self._stack_address, 8)
        return self.read_word() | self.read_word() << 32


class EmulatedMachine:
    image_region_start = IMAGE_GAP * 0x100
    unmapped_region_start = 0x6000_0000

    def __init__(self, image):
        self.arch = image.arch
        self.aligns_doublewords = image.arch == "arm64_32" or image.cpu_subtype == "V7K"
        self._processor = _PROCESSORS[image.arch]
        self._cpu = unicorn.Uc(self._processor.unicorn_arch, self._processor.unicorn_mode)
        if self.arch == "arm":
            self._cpu.reg_write(arm_const.UC_ARM_REG_FPEXC, _FPEXC_ENABLE)
        self.map(_STUBS_ADDRESS, _STUBS_SIZE, "r-x", self._processor.return_instruction * (_STUBS_SIZE // _WORD_SIZE))
        self.map(_HEAP_ADDRESS, _HEAP_SIZE, "rw-", b"")
        self.map(_STACK_ADDRESS, _STACK_SIZE, "rw-", b"")
        self._libc = MinimalLibc(self, range(_HEAP_ADDRESS, _HEAP_ADDRESS + _HEAP_SIZE))
        self._tlv_blocks = {}  # the address of each image's thread-local variables, by key
        self._define_symbols()

    def _define_symbols(self):
        """Assign a stub address to each libSystem function, and install the hook that dispatches calls."""
        handlers = self._libc.create_handlers()
        handlers |= {"dyld_stub_binder": self._bind_lazy_symbol, "__tlv_bootstrap": self._get_tlv_address}
        stub_addresses = {symbol: _STUBS_ADDRESS + _WORD_SIZE * index for index, symbol in enumerate(handlers)}
        self._handlers_by_address = {stub_addresses[symbol]: handler for symbol, handler in handlers.items()}
        self.symbol_addresses = stub_addresses | self._libc.variable_addresses
        last_address = max(self._handlers_by_address)
        self._cpu.hook_add(unicorn.UC_HOOK_CODE, self._dispatch_call, begin=_STUBS_ADDRESS, end=last_address)

    def run_program(self, dyld, tracer, command, cwd, env, stdin, timeout):
        """Run `command`, and return its exit status, stdout and stderr."""
        self._dyld, self._command, self._timeout = dyld, command, timeout
        entry_point = dyld.load_executable()
        try:
            argv, envp, apple = map(self._libc.allocate_string_array, (command, [], []))
            exit_status = self._run_until_exit(entry_point, [len(command), argv, envp, apple])
        except ProgramExit as program_exit:
            exit_status = program_exit.status
        except unicorn.UcError as error:
            self._libc.stderr += self._format_crash_report(error).encode(errors="surrogateescape")
            exit_status = -signal.SIGSEGV
        return exit_status, bytes(self._libc.stdout), bytes(self._libc.stderr)

    def _format_crash_report(self, error):
        crash_location = self._dyld.symbolize_address(self._cpu.reg_read(self._processor.program_counter))
        return_location = self._dyld.symbolize_address(self._cpu.reg_read(self._processor.link_register))
        return f"{error}\n  at {crash_location}\n  lr {return_location}\n"

    def _run_until_exit(self, entry_point, arguments):
        try:
            for initializer in iter(self._dyld.pop_initializer, 0):
                self._call_function(initializer, *arguments)
            exit_status = self._call_function(entry_point, *arguments) & 0xFF
        except ProgramExit as program_exit:
            if not program_exit.runs_exit_handlers:
                raise
            exit_status = program_exit.status
        while self._libc.exit_handlers:
            self._call_function(*self._libc.exit_handlers.pop())
        for terminator in iter(self._dyld.pop_terminator, 0):
            self._call_function(terminator)
        return exit_status

    def _call_function(self, address, *arguments):
        """Emulate a call of the function at `address`, and return its result."""
        cpu, processor = self._cpu, self._processor
        for register, value in zip(processor.argument_registers, arguments, strict=False):
            cpu.reg_write(register, value)
        cpu.reg_write(processor.stack_pointer, _STACK_ADDRESS + _STACK_SIZE - PAGE_SIZE)
        cpu.reg_write(processor.link_register, _SENTINEL_RETURN_ADDRESS)
        cpu.emu_start(address, _SENTINEL_RETURN_ADDRESS, timeout=int((self._timeout or 0) * unicorn.UC_SECOND_SCALE))
        if cpu.reg_read(processor.program_counter) != _SENTINEL_RETURN_ADDRESS:
            raise subprocess.TimeoutExpired(self._command, self._timeout)
        return cpu.reg_read(processor.argument_registers[0])

    def _dispatch_call(self, cpu, address, _instruction_size, _user_data):
        register_values = [cpu.reg_read(register) for register in self._processor.argument_registers]
        arguments = ArgumentReader(self, register_values, cpu.reg_read(self._processor.stack_pointer))
        result = self._handlers_by_address[address](arguments)
        if result is not None:
            cpu.reg_write(self._processor.argument_registers[0], result % 2**32)

    def _bind_lazy_symbol(self, _arguments):
        """Implement dyld_stub_binder: pop the image cookie and the lazy bind offset, bind, and jump to the target."""
        stack_address = self._cpu.reg_read(self._processor.stack_pointer)
        if self.arch == "arm":
            cookie_slot, offset_slot, frame_size = stack_address, stack_address + 4, 8
        else:
            cookie_slot, offset_slot, frame_size = stack_address + 8, stack_address, 16
        self._cpu.reg_write(self._processor.stack_pointer, stack_address + frame_size)
        target_address = self._dyld.bind_lazy_symbol(self.read_word(cookie_slot), self.read_word(offset_slot))
        self._cpu.reg_write(self._processor.program_counter, target_address)

    def _get_tlv_address(self, arguments):
        """Implement _tlv_bootstrap: return the address of the variable whose descriptor is the first argument."""
        descriptor = arguments.read_word()
        key, offset = self.read_word(descriptor + _WORD_SIZE), self.read_word(descriptor + 2 * _WORD_SIZE)
        if key not in self._tlv_blocks:
            template_address, template_size = self._dyld.mappings[key - 1].get_tlv_template()
            self._tlv_blocks[key] = self._libc.allocate_copy(self.read(template_address, template_size))
        return self._tlv_blocks[key] + offset

    def map(self, address, size, protection, content):
        self._cpu.mem_map(address, align_up(size, PAGE_SIZE), parse_protection(protection))
        self.write(address, content)

    def read(self, address, size):
        return bytes(self._cpu.mem_read(address, size))

    def write(self, address, content):
        self._cpu.mem_write(address, content)

    def read_word(self, address):
        return int.from_bytes(self.read(address, _WORD_SIZE), "little")
