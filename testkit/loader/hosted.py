"""Runs a 64-bit program inside a static Linux executable, the host: natively on x86_64, and under qemu otherwise.

The host provides the C library. When the program needs dyld, the host sends a request over a socket, and executes the
system calls that this module sends back until it receives the reply. Memory contents are transferred through a
temporary file that is open in both processes.
"""

import mmap
import os
import signal
import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from testkit.loader.host import build_host
from testkit.loader.image import LoadError
from testkit.loader.memory import ADDRESS_MASK, IMAGE_GAP, PAGE_SIZE, align_up, parse_protection

_REQUEST = struct.Struct("<24s3Q")  # a service name and its arguments
_COMMAND_ARGUMENT_COUNT = 6
_COMMAND = struct.Struct(f"<q{_COMMAND_ARGUMENT_COUNT}Q")  # a system call and its arguments, or _REPLY and a result
_REPLY, _SIGN_POINTER = -1, -2  # the commands that are not system calls
_UINT64 = struct.Struct("<Q")
_MAP_FIXED_NOREPLACE = 0x100000
_TRACED_ARGUMENT_COUNT = 10
_MAX_BACKTRACE_DEPTH = 12


class _LinuxAbi(NamedTuple):
    """The system call numbers and registers of an architecture. A register is a 64-bit index into mcontext_t."""

    emulator_command: list[str]
    sys_mmap: int
    sys_pread: int
    sys_pwrite: int
    argument_registers: tuple[int, ...]
    result_register: int
    frame_pointer: int
    stack_pointer: int
    program_counter: int
    link_register: int | None
    trap_pc_offset: int  # the program counter that SIGTRAP reports, minus the address of the trap instruction


_LINUX_ABIS = {
    "x86_64": _LinuxAbi(
        emulator_command=[],
        sys_mmap=9,
        sys_pread=17,
        sys_pwrite=18,
        argument_registers=(8, 9, 12, 14, 0, 1),  # rdi, rsi, rdx, rcx, r8, r9
        result_register=13,
        frame_pointer=10,
        stack_pointer=15,
        program_counter=16,
        link_register=None,
        trap_pc_offset=1,
    ),
    "arm64": _LinuxAbi(
        # Enable every extension that compilers assume on Apple's CPUs, except those that are slow to emulate.
        emulator_command=["qemu-aarch64", "-cpu", "max,sve=off,sme=off,pauth=off"],
        sys_mmap=222,
        sys_pread=67,
        sys_pwrite=68,
        argument_registers=tuple(range(1, 9)),  # x0 to x7
        result_register=1,
        frame_pointer=30,
        stack_pointer=32,
        program_counter=33,
        link_register=31,
        trap_pc_offset=0,
    ),
}
# qemu's own signature algorithm is much faster than QARMA. The seed determines the keys, so runs are reproducible.
_LINUX_ABIS["arm64e"] = _LINUX_ABIS["arm64"]._replace(
    emulator_command=["qemu-aarch64", "-cpu", "max,sve=off,sme=off,pauth-impdef=on", "-seed", "1"]
)


class _StoppedThread:
    """A thread that is in the host's signal handler, with its saved registers at `context_address`."""

    def __init__(self, machine, context_address):
        self._machine = machine
        self._abi = machine.abi
        self._context_address = context_address
        self._registers = machine.read_uint64s(context_address, self._abi.program_counter + 1)
        self.trap_address = self._registers[self._abi.program_counter] - self._abi.trap_pc_offset

    def read_arguments(self):
        """Return the values of the argument registers, followed by values from the top of the stack."""
        values = [self._registers[register] for register in self._abi.argument_registers]
        stack_address = self._registers[self._abi.stack_pointer]
        return values + self._machine.read_uint64s(stack_address, _TRACED_ARGUMENT_COUNT - len(values))

    def set_result(self, value):
        self._set_register(self._abi.result_register, value)

    def set_program_counter(self, address):
        self._set_register(self._abi.program_counter, address)

    def _set_register(self, register, value):
        self._machine.write(self._context_address + _UINT64.size * register, _UINT64.pack(value))

    def walk_stack(self):
        """Yield a label and a code address for each line of the backtrace, following frame pointers."""
        yield "at", self._registers[self._abi.program_counter]
        if self._abi.link_register:
            yield "lr", self._registers[self._abi.link_register]
        frame_address = self._registers[self._abi.frame_pointer]
        for _ in range(_MAX_BACKTRACE_DEPTH):
            if len(frame_record := self._machine.read_uint64s(frame_address, 2)) < 2:
                return
            frame_address, return_address = frame_record
            yield "from", return_address


class HostedMachine:
    image_region_start = IMAGE_GAP * 0x2_0000
    unmapped_region_start = 0x1F_0000_0000

    def __init__(self, arch):
        self.arch = arch
        self.abi = _LINUX_ABIS[arch]
        self._host_path, self.symbol_addresses = build_host(arch)
        # The first page of the shared file is the buffer of `read` and `write`. The mapped segments follow it.
        self._shared_file_size = PAGE_SIZE
        self._crash_report = ""

    def run_program(self, dyld, tracer, command, cwd, env, stdin, timeout):
        """Run `command`, and return its exit status, stdout and stderr."""
        self._dyld, self._tracer = dyld, tracer
        self._socket, host_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with self._socket, host_socket, tempfile.TemporaryFile() as shared_file, ThreadPoolExecutor(1) as pool:
            self._shared_fd = shared_file.fileno()
            with self._start_host(host_socket, command, cwd, env) as process:
                server = pool.submit(self._serve_requests, process)
                try:
                    stdout, stderr = process.communicate(stdin, timeout)
                finally:
                    process.kill()
                    self._socket.shutdown(socket.SHUT_RDWR)
            server.result()
        return process.returncode, stdout, stderr + self._crash_report.encode(errors="surrogateescape")

    def _start_host(self, host_socket, command, cwd, env):
        """Start the host process, which inherits the shared file and takes ownership of `host_socket`."""
        with host_socket:
            return subprocess.Popen(
                [*self.abi.emulator_command, self._host_path, str(host_socket.fileno()), *command],
                cwd=cwd,
                env=env,
                pass_fds=[host_socket.fileno(), self._shared_fd],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )

    def _serve_requests(self, process):
        try:
            while request := self._socket.recv(_REQUEST.size):
                padded_name, *arguments = _REQUEST.unpack(request)
                service_name = padded_name.rstrip(b"\0").decode()
                service = self._handle_signal if service_name == "handle_signal" else getattr(self._dyld, service_name)
                parameter_count = service.__code__.co_argcount - 1  # The count excludes `self`.
                self._send_command(_REPLY, service(*arguments[:parameter_count]))
        except ConnectionError:
            pass  # Another thread terminated the program during the request. The exit status reports the cause.
        except Exception:
            process.kill()
            raise

    def _handle_signal(self, signal_number, context_address, fault_address):
        """Process a trap or record a crash report, and return whether the program resumes."""
        thread = _StoppedThread(self, context_address)
        if signal_number == signal.SIGTRAP and self._tracer.handle_trap(self, thread):
            return True
        heading = signal.Signals(signal_number).name
        if signal_number in (signal.SIGSEGV, signal.SIGBUS):
            heading += f" accessing {self._dyld.symbolize_address(fault_address)}"
            if self.arch == "arm64e" and fault_address > ADDRESS_MASK:
                heading += f", an unauthenticated pointer to {self._symbolize_pointer(fault_address)}"
        frames = [f"  {label} {self._symbolize_pointer(address)}\n" for label, address in thread.walk_stack()]
        self._crash_report = f"{heading}\n{''.join(frames)}"
        return False

    def _symbolize_pointer(self, pointer):
        return self._dyld.symbolize_address(pointer & ADDRESS_MASK if self.arch == "arm64e" else pointer)

    def _send_command(self, syscall_number, *arguments):
        padding = [0] * (_COMMAND_ARGUMENT_COUNT - len(arguments))
        self._socket.send(_COMMAND.pack(syscall_number, *(argument % 2**64 for argument in arguments), *padding))

    def _execute_syscall(self, syscall_number, *arguments):
        """Execute a system call in the host, and return its result. Omitted arguments are 0."""
        self._send_command(syscall_number, *arguments)
        if not (response := self._socket.recv(_UINT64.size)):
            raise ConnectionResetError
        return int.from_bytes(response, "little", signed=True)

    def sign_pointer(self, pointer, schema, address=0):
        """Return `pointer` signed with the SigningSchema `schema`, for storage at `address`. Null stays null."""
        modifier = schema.discriminator
        if schema.has_address_diversity:
            modifier = modifier << ADDRESS_MASK.bit_length() | address
        return pointer and self._execute_syscall(_SIGN_POINTER, pointer, schema.key, modifier) % 2**64

    def map(self, address, size, protection, content):
        file_offset, size = self._shared_file_size, align_up(size, PAGE_SIZE)
        self._shared_file_size += size
        os.ftruncate(self._shared_fd, self._shared_file_size)
        os.pwrite(self._shared_fd, content, file_offset)
        flags = mmap.MAP_PRIVATE | _MAP_FIXED_NOREPLACE
        arguments = address, size, parse_protection(protection), flags, self._shared_fd, file_offset
        if self._execute_syscall(self.abi.sys_mmap, *arguments) != address:
            raise LoadError(f"cannot map {size:#x} bytes at {address:#x} with protection {protection}")

    def read(self, address, size):
        """Return `size` bytes at `address`, or b"" if the address is unreadable. `size` must not exceed a page."""
        copied_size = self._execute_syscall(self.abi.sys_pwrite, self._shared_fd, address, size)
        return os.pread(self._shared_fd, max(0, copied_size), 0)

    def write(self, address, content):
        os.pwrite(self._shared_fd, content, 0)
        if self._execute_syscall(self.abi.sys_pread, self._shared_fd, address, len(content)) != len(content):
            raise LoadError(f"cannot write {len(content)} bytes at {self._dyld.symbolize_address(address)}")

    def read_uint64s(self, address, value_count):
        content = self.read(address, value_count * _UINT64.size)
        return list(struct.unpack_from(f"<{len(content) // _UINT64.size}Q", content))
