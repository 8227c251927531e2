"""The script that calls libLTO in a separate process. It imports nothing from probelink.

Its argument is the path of a marshalled list of calls, each of which is the name of a method of `LtoLibrary` and the
arguments. It names its output files as llvm-lto2 does. On an error, it prints one line to standard error and exits.
"""

import ctypes
import marshal
import os
import sys

type Settings = tuple[
    bytes, bytes, bool, bool
]  # the output prefix, the CPU, -save-temps, and whether to skip optimizing

MIN_API_VERSION = 28  # LLVM 12
LIBRARY_ERROR_STATUS = 2  # the exit status if the library is unusable
PIC_MODEL_DYNAMIC = 1
NO_PRUNING = -1
SEVERITY_ERROR = 0
SEVERITY_NAMES = {SEVERITY_ERROR: b"error", 1: b"warning", 2: b"note", 3: b"remark"}
STDERR = 2
# The fields of lto_symbol_attributes, from <llvm-c/lto.h>, and the letters of `llvm-lto2 dump-symtab` for their values.
PERMISSIONS_MASK, PERMISSIONS_CODE = 0xE0, 0xA0
DEFINITION_MASK, DEFINITION_TENTATIVE = 0x700, 0x200
DEFINITION_LETTERS = {DEFINITION_TENTATIVE: b"C", 0x300: b"W", 0x400: b"U", 0x500: b"UW"}
SCOPE_MASK, SCOPE_INTERNAL = 0x3800, 0x800
SCOPE_LETTERS = {0x1000: b"H", 0x2800: b"DO"}

HANDLE_FUNCTIONS = """lto_module_create_in_local_context lto_module_create_from_memory_with_path lto_codegen_create
    lto_codegen_compile_optimized thinlto_create_codegen"""
STRING_FUNCTIONS = "lto_get_error_message lto_module_get_symbol_name lto_module_get_asm_undef_symbol_name"
BOOL_FUNCTIONS = "lto_codegen_add_module lto_codegen_optimize lto_codegen_write_merged_modules"


class Handle(ctypes.c_void_p):
    """An opaque libLTO pointer. ctypes does not convert a subclass to int, so it is passed back at pointer width."""


class ObjectBuffer(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t))


FUNCTIONS_BY_RETURN_TYPE: dict[type, str] = {
    Handle: HANDLE_FUNCTIONS,
    ctypes.c_char_p: STRING_FUNCTIONS,
    ctypes.c_bool: BOOL_FUNCTIONS,
    ObjectBuffer: "thinlto_module_get_object",
}
DiagnosticHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


def report_diagnostic(severity: int, message: bytes, _context: object = None, exit_status: int = 1) -> None:
    """Print `message` to standard error, and exit if `severity` is SEVERITY_ERROR."""
    os.write(STDERR, b"%s: %s\n" % (SEVERITY_NAMES[severity], message))
    if severity == SEVERITY_ERROR:
        os._exit(exit_status)


def read_file(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write_object(output_prefix: bytes, task: int, contents: bytes) -> None:
    with open(b"%s.%d" % (output_prefix, task), "wb") as file:
        file.write(contents)


def format_symbol(name: bytes, attributes: int) -> bytes:
    if attributes & SCOPE_MASK == SCOPE_INTERNAL:
        return b""
    letters = SCOPE_LETTERS.get(attributes & SCOPE_MASK, b"D") + DEFINITION_LETTERS.get(
        attributes & DEFINITION_MASK, b""
    )
    letters += b"X" if attributes & PERMISSIONS_MASK == PERMISSIONS_CODE else b""
    # libLTO does not report the size of a common symbol.
    details = b" size 1 align 1\n" if attributes & DEFINITION_MASK == DEFINITION_TENTATIVE else b""
    return b"%s %s\n%s" % (letters, name, details)


class LtoLibrary:
    def load_library(self, path: str, llvm_options: list[bytes]) -> None:
        try:
            self.api = ctypes.CDLL(path)
            if (version := self.api.lto_api_version()) < MIN_API_VERSION:
                raise OSError(f"libLTO API version {version} is below the minimum {MIN_API_VERSION} (LLVM 12)")
        except (OSError, AttributeError) as error:
            message = os.fsencode(str(error).removeprefix(f"{path}: "))
            report_diagnostic(SEVERITY_ERROR, message, exit_status=LIBRARY_ERROR_STATUS)
        for return_type, function_names in FUNCTIONS_BY_RETURN_TYPE.items():
            for function_name in function_names.split():
                if hasattr(self.api, function_name):
                    getattr(self.api, function_name).restype = return_type
        self.api.lto_set_debug_options((ctypes.c_char_p * len(llvm_options))(*llvm_options), len(llvm_options))

    def list_symbols(self, path: bytes) -> None:
        """Print the symbols of the module at `path`, in the format of `llvm-lto2 dump-symtab`."""
        api, bitcode, lines = self.api, read_file(path), [b"target triple: \n"]
        module = api.lto_module_create_in_local_context(bitcode, ctypes.c_size_t(len(bitcode)), path)
        self.check_success(module)
        for index in range(api.lto_module_get_num_symbols(module)):
            name = api.lto_module_get_symbol_name(module, index)
            lines.append(format_symbol(name, api.lto_module_get_symbol_attribute(module, index)))
        if hasattr(api, "lto_module_get_num_asm_undef_symbols"):  # added in API version 30
            for index in range(api.lto_module_get_num_asm_undef_symbols(module)):
                lines.append(b"DUA %s\n" % api.lto_module_get_asm_undef_symbol_name(module, index))
        api.lto_module_dispose(module)
        sys.stdout.buffer.writelines(lines)

    def parse_module(self, path: bytes) -> Handle:
        bitcode = read_file(path)
        module: Handle = self.api.lto_module_create_from_memory_with_path(bitcode, ctypes.c_size_t(len(bitcode)), path)
        self.check_success(module)
        return module

    def compile_full_lto(self, paths: list[bytes], preserved_names: list[bytes], settings: Settings) -> None:
        output_prefix, cpu, saves_temps, skips_optimization = settings
        api, object_size, handler = self.api, ctypes.c_size_t(), DiagnosticHandler(report_diagnostic)
        generator = api.lto_codegen_create()
        api.lto_codegen_set_diagnostic_handler(generator, handler, None)
        api.lto_codegen_set_pic_model(generator, PIC_MODEL_DYNAMIC)
        api.lto_codegen_set_cpu(generator, cpu)
        # The lto_codegen functions that return a bool return true on failure.
        for module in map(self.parse_module, paths):
            self.check_success(not api.lto_codegen_add_module(generator, module))
            api.lto_module_dispose(module)
        for name in preserved_names:
            api.lto_codegen_add_must_preserve_symbol(generator, name)
        if saves_temps or skips_optimization:  # this or the optimizer must create the target machine
            self.check_success(not api.lto_codegen_write_merged_modules(generator, output_prefix + b".0.0.preopt.bc"))
        self.check_success(skips_optimization or not api.lto_codegen_optimize(generator))
        if saves_temps:
            self.check_success(not api.lto_codegen_write_merged_modules(generator, output_prefix + b".0.4.opt.bc"))
        object_start = api.lto_codegen_compile_optimized(generator, ctypes.byref(object_size))
        self.check_success(object_start)
        write_object(output_prefix, 0, ctypes.string_at(object_start, object_size.value))

    def compile_thin_lto(
        self, paths: list[bytes], preserved_names: list[bytes], settings: Settings, cache_directory: bytes
    ) -> None:
        output_prefix, cpu, saves_temps, skips_optimization = settings
        api, generator = self.api, self.api.thinlto_create_codegen()
        api.thinlto_codegen_set_pic_model(generator, PIC_MODEL_DYNAMIC)
        api.thinlto_codegen_set_cpu(generator, cpu)
        api.thinlto_codegen_set_codegen_only(generator, skips_optimization)
        api.thinlto_codegen_set_cache_dir(generator, cache_directory)
        api.thinlto_codegen_set_cache_pruning_interval(generator, NO_PRUNING)
        if saves_temps:  # libLTO appends its file names to this prefix
            api.thinlto_codegen_set_savetemps_dir(generator, output_prefix + b".thin.")
        bitcode_by_path = {path: read_file(path) for path in paths}  # libLTO does not copy the bitcode
        for path, bitcode in bitcode_by_path.items():
            api.thinlto_codegen_add_module(generator, path, bitcode, len(bitcode))
        for name in preserved_names:
            api.thinlto_codegen_add_must_preserve_symbol(generator, name, len(name))
        api.thinlto_codegen_process(generator)
        for index in range(len(paths)):
            buffer = api.thinlto_module_get_object(generator, index)
            write_object(output_prefix, index + 1, ctypes.string_at(buffer.start, buffer.size))

    def check_success(self, succeeded: object) -> None:
        """Exit with the last error message of libLTO if `succeeded` is false or a null pointer."""
        if not succeeded:
            report_diagnostic(SEVERITY_ERROR, self.api.lto_get_error_message() or b"libLTO set no error message")


def run_calls(request_path: str) -> None:
    library = LtoLibrary()
    for method_name, *arguments in marshal.loads(read_file(os.fsencode(request_path))):
        getattr(library, method_name)(*arguments)


if __name__ == "__main__":
    run_calls(sys.argv[1])
