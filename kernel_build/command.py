"""The setuptools command that stages, translates and compiles the changed kernels in parallel."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from kernel_build.declarations import declare_records
from kernel_build.sources import SOURCE_ROOT, StagingError, bypass_compiled_kernels, find_kernels
from kernel_build.staging import StagedKernel

STAGING_DIRECTORY = Path("build/kernels")
CACHE_DIRECTORY = Path(os.environ.get("PROBELINK_KERNEL_CACHE", "build/kernel-cache"))
RUNTIME_MODULE = "probelink.columns._cython_runtime"  # Cython's memoryview support, built once for all kernels
DIRECTIVES = "infer_types=True,wraparound=False,initializedcheck=False,binding=False,auto_pickle=False"
C_FLAGS = ["-O2", "-g0", "-w", "-DCYTHON_CLINE_IN_TRACEBACK=0", "-DCYTHON_COMPRESS_STRINGS=0"]
# Bounds checks push small functions over GCC's inlining limits. Clang ignores these parameters.
C_FLAGS += [
    "--param=max-inline-insns-single=500",
    "--param=inline-unit-growth=400",
    "--param=large-function-growth=900",
]
# A link loads about forty kernels. These flags give each two memory mappings instead of five.
LINK_FLAGS = ["-Wl,-z,noseparate-code,-z,norelro"] if sys.platform == "linux" else []
# These select the target of Apple's compiler without appearing on its command line.
COMPILER_VARIABLES = ("MACOSX_DEPLOYMENT_TARGET", "SDKROOT")


def get_staged_path(module: str, suffix: str) -> Path:
    return STAGING_DIRECTORY.joinpath(*module.split(".")).with_suffix(suffix)


def list_extensions() -> list[Extension]:
    modules = [RUNTIME_MODULE, *find_kernels()]
    return [Extension(module, [], extra_compile_args=C_FLAGS, extra_link_args=LINK_FLAGS) for module in modules]


def write_staged_file(module: str, suffix: str, text: str) -> None:
    path = get_staged_path(module, suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    for package in path.parents[: module.count(".")]:
        (package / "__init__.py").touch()
    path.write_text(text, "utf-8")


def stage_kernel(module: str) -> str:
    """Write the files that Cython reads to translate `module`, and return their concatenated text."""
    kernel = StagedKernel(module)
    texts = [kernel.generate_source()]
    write_staged_file(module, ".py", texts[0])
    pending, visited = sorted(kernel.record_modules), set()
    while pending:
        if (record_module := pending.pop()) not in visited:
            visited.add(record_module)
            text, dependencies = declare_records(record_module)
            write_staged_file(record_module, ".pxd", text)
            texts.append(text)
            pending += sorted(dependencies)
    return "".join(texts)


def run_cython(arguments: list[str]) -> str:
    """Run Cython with `arguments`, and return its error messages, which are empty on success."""
    result = subprocess.run([sys.executable, "-m", "cython", *arguments], capture_output=True, text=True)
    if not result.returncode:
        return ""
    # Cython prints a hint for every bounds check, so its output is shown only on failure.
    lines = [line for line in result.stderr.splitlines() if "performance hint" not in line]
    return "\n".join([*lines, f"Cython exited with status {result.returncode}\n"])


def translate_to_c(modules: list[str], process_count: int) -> None:
    """Write the C file of each of `modules`. Starting Cython takes longer than most kernels, so they are batched."""
    options = ["-3", "-X", DIRECTIVES, "--shared", RUNTIME_MODULE, "-I", str(STAGING_DIRECTORY)]
    sources = [str(get_staged_path(module, ".py")) for module in modules if module != RUNTIME_MODULE]
    commands = [options + sources[index::process_count] for index in range(min(process_count, len(sources)))]
    if RUNTIME_MODULE in modules:
        runtime_path = get_staged_path(RUNTIME_MODULE, ".c")
        commands.append(["generate-shared", "--module-name", RUNTIME_MODULE, str(runtime_path)])
    with ThreadPoolExecutor(process_count) as executor:
        if errors := "".join(executor.map(run_cython, commands)):
            raise CompileError(errors)


def remove_stale_kernels() -> None:
    """Remove each compiled module whose source is no longer a kernel, because it would shadow that source."""
    for compiled in SOURCE_ROOT.rglob("*.so"):
        module = ".".join(compiled.relative_to(SOURCE_ROOT).parts).partition(".cpython")[0]
        if module != RUNTIME_MODULE and module not in find_kernels():
            compiled.unlink()


def read_compiler_version(compile_command: list[str]) -> str:
    """Return the output of `--version`. That of clang includes the default target."""
    try:
        return subprocess.run([*compile_command, "--version"], capture_output=True, errors="replace").stdout
    except OSError as error:
        raise CompileError(f"cannot run the C compiler {compile_command[0]}: {error.strerror}") from None


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        bypass_compiled_kernels()
        shutil.rmtree(STAGING_DIRECTORY, ignore_errors=True)
        remove_stale_kernels()
        try:
            self.staged_texts = {RUNTIME_MODULE: "", **{module: stage_kernel(module) for module in find_kernels()}}
        except StagingError as error:
            raise CompileError(error) from None
        self.parallel = process_count = os.process_cpu_count() or 1
        self.force = True
        changed_modules = [module for module in self.staged_texts if not self.get_cache_path(module).exists()]
        translate_to_c(changed_modules, process_count)
        super().build_extensions()

    @cached_property
    def toolchain_key(self) -> str:
        """Everything but the source that determines a compiled kernel. On macOS, EXT_SUFFIX names no architecture."""
        compile_command, link_command = self.compiler.compiler_so, self.compiler.linker_so  # with ARCHFLAGS and CFLAGS
        parts = [version("Cython"), DIRECTIVES, sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_platform()]
        parts += [read_compiler_version(compile_command), *compile_command, *C_FLAGS, *link_command, *LINK_FLAGS]
        return "\0".join([*parts, *(os.environ.get(name, "") for name in COMPILER_VARIABLES)])

    def get_cache_path(self, module: str) -> Path:
        key = "\0".join([module, self.toolchain_key, self.staged_texts[module]])
        return CACHE_DIRECTORY / hashlib.sha256(key.encode()).hexdigest()

    def build_extension(self, ext: Extension) -> None:
        cache_path, output_path = self.get_cache_path(ext.name), Path(self.get_ext_fullpath(ext.name))
        if not cache_path.exists():
            ext.sources = [str(get_staged_path(ext.name, ".c"))]
            super().build_extension(ext)
            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(output_path, cache_path.with_suffix(f".{os.getpid()}")), cache_path)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.unlink(missing_ok=True)  # macOS caches a signature by vnode, and refuses a file changed in place
        shutil.copy(cache_path, output_path)
