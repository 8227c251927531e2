"""The subset of libSystem that is available to 32-bit programs."""

import os
import re
import signal
import struct

from testkit.loader.memory import read_c_string

_CONVERSION_SPECIFICATION = re.compile(rb"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z|j|t)?(.)")
_BIT_WIDTHS = {b"hh": 8, b"h": 16, b"ll": 64, b"j": 64}  # The key is a length modifier. The default width is 32.
_MALLOC_ALIGNMENT = 16
_STACK_CANARY = 0x0DDBA100


class ProgramExit(Exception):
    """Terminates the emulated program with `status`."""

    def __init__(self, status, runs_exit_handlers=False):
        self.status = status
        self.runs_exit_handlers = runs_exit_handlers


def _to_signed(value, bit_width=32):
    sign_bit = 1 << bit_width - 1
    return (value + sign_bit) % (1 << bit_width) - sign_bit


def _compare_bytes(left, right):
    return (left > right) - (left < right)


def _create_handler(method):
    """Return a function that calls `method` with arguments from an ArgumentReader."""
    parameter_names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    return lambda reader: method(*(reader if name == "varargs" else reader.read_word() for name in parameter_names))


class MinimalLibc:
    """A method named `c_NAME` implements the C function NAME.

    Each parameter receives a 32-bit value, except that a parameter named `varargs` receives the ArgumentReader.
    """

    def __init__(self, machine, heap_range):
        self._machine = machine
        self._heap_range = heap_range
        self._next_free_address = heap_range.start
        self._allocation_sizes = {0: 0}  # The key is an address. The NULL entry supports realloc(NULL, size).
        self.stdout, self.stderr = bytearray(), bytearray()
        self.exit_handlers = []  # Each entry is (function address, argument).
        stdout_handle, stderr_handle = self.c_malloc(1), self.c_malloc(1)
        self._stream_buffers = {stdout_handle: self.stdout, stderr_handle: self.stderr}
        values = {"___stdoutp": stdout_handle, "___stderrp": stderr_handle, "___stack_chk_guard": _STACK_CANARY}
        self.variable_addresses = {name: self.allocate_copy(struct.pack("<I", value)) for name, value in values.items()}

    def create_handlers(self):
        """Return a dictionary from each function's symbol name to a callable that takes an ArgumentReader."""
        method_names = [name for name in dir(self) if name.startswith("c_")]
        return {name.removeprefix("c"): _create_handler(getattr(self, name)) for name in method_names}

    def allocate_copy(self, content):
        """Copy `content` to the heap, and return its address."""
        address = self.c_malloc(len(content))
        self._machine.write(address, content)
        return address

    def allocate_string_array(self, strings):
        """Copy `strings` to the heap, and return the address of a NULL-terminated array of pointers to them."""
        addresses = [self.allocate_copy(os.fsencode(string) + b"\0") for string in strings]
        return self.allocate_copy(struct.pack(f"<{len(strings) + 1}I", *addresses, 0))

    def _read_string(self, address):
        return read_c_string(self._machine, address)

    # Memory and strings. Freed memory is never reused, so every allocation is zero-filled.

    def c_malloc(self, size):
        if self._next_free_address + size not in self._heap_range:
            return 0
        address = self._next_free_address
        self._allocation_sizes[address] = size
        self._next_free_address += size + _MALLOC_ALIGNMENT - size % _MALLOC_ALIGNMENT
        return address

    def c_calloc(self, element_count, element_size):
        return self.c_malloc(element_count * element_size)

    def c_realloc(self, old_address, size):
        new_address = self.c_malloc(size)
        return new_address and self.c_memcpy(new_address, old_address, min(size, self._allocation_sizes[old_address]))

    def c_free(self, address):
        if address:
            del self._allocation_sizes[address]

    def c_memcpy(self, destination, source, size):
        self._machine.write(destination, self._machine.read(source, size))
        return destination

    def c_memset(self, destination, value, size):
        self._machine.write(destination, bytes([value & 0xFF]) * size)
        return destination

    def c_bzero(self, destination, size):
        self.c_memset(destination, 0, size)

    def c_memcmp(self, left, right, size):
        return _compare_bytes(self._machine.read(left, size), self._machine.read(right, size))

    def c_strlen(self, string):
        return len(self._read_string(string))

    def c_strcmp(self, left, right):
        return _compare_bytes(self._read_string(left), self._read_string(right))

    def c_strcpy(self, destination, source):
        return self.c_memcpy(destination, source, self.c_strlen(source) + 1)

    c_memmove = c___memcpy_chk = c___memmove_chk = c_memcpy
    c___memset_chk, c___strcpy_chk = c_memset, c_strcpy

    # Output.

    def _format_string(self, format_address, varargs):
        varargs.start_variadic_arguments()
        format_string = self._read_string(format_address)
        return _CONVERSION_SPECIFICATION.sub(lambda match: self._format_value(*match.groups(), varargs), format_string)

    def _format_value(self, options, length_modifier, conversion, varargs):
        """Format the next argument in `varargs`. `options` contains the flags, the field width and the precision."""
        if conversion == b"%":
            return conversion
        specification = b"%#" + options + b"x" if conversion == b"p" else b"%" + options + conversion
        if conversion in b"eEfgG":
            return specification % struct.unpack("<d", struct.pack("<Q", varargs.read_variadic_doubleword()))
        bit_width = _BIT_WIDTHS.get(length_modifier, 32)
        value = varargs.read_variadic_doubleword() if bit_width == 64 else varargs.read_word() % (1 << bit_width)
        if conversion == b"s":
            return specification % self._read_string(value)
        return specification % (_to_signed(value, bit_width) if conversion in b"di" else value)

    def _append_output(self, buffer, content):
        buffer += content
        return len(content)

    def c_printf(self, format_address, varargs):
        return self._append_output(self.stdout, self._format_string(format_address, varargs))

    def c_fprintf(self, stream, format_address, varargs):
        return self._append_output(self._stream_buffers[stream], self._format_string(format_address, varargs))

    def c_puts(self, string):
        return self._append_output(self.stdout, self._read_string(string) + b"\n")

    def c_fputs(self, string, stream):
        return self._append_output(self._stream_buffers[stream], self._read_string(string))

    def c_putchar(self, character):
        self.stdout.append(character & 0xFF)
        return character

    def c_fwrite(self, source, element_size, element_count, stream):
        self._append_output(self._stream_buffers[stream], self._machine.read(source, element_size * element_count))
        return element_count

    def c_fflush(self):
        return 0

    # Process termination.

    def c_exit(self, status):
        raise ProgramExit(status & 0xFF, runs_exit_handlers=True)

    def c_abort(self):
        raise ProgramExit(-signal.SIGABRT)

    c___stack_chk_fail = c_abort

    def c_atexit(self, function):
        return self.c___cxa_atexit(function, 0)

    def c___cxa_atexit(self, function, argument):
        self.exit_handlers.append((function, argument))
        return 0

    # Integer division, for CPUs without a divide instruction.

    def c___udivsi3(self, dividend, divisor):
        return dividend // divisor

    def c___umodsi3(self, dividend, divisor):
        return dividend % divisor

    def c___divsi3(self, dividend, divisor):
        return int(_to_signed(dividend) / _to_signed(divisor))

    def c___modsi3(self, dividend, divisor):
        return _to_signed(dividend) - self.c___divsi3(dividend, divisor) * _to_signed(divisor)
