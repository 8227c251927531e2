"""Compiles the XRay runtime for a target, and computes the clang flags that link it."""

import hashlib
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from probelink.errors import ErrorContext, ProbelinkError
from probelink.named_tuples import NamedTuple

__all__ = ["link_flags"]

RUNTIME_DIRECTORY = Path(__file__).with_name("runtime")
# All copies of the runtime in a process share these symbols. The executable must export them, so that a library that is
# loaded with dlopen binds to the executable's definitions.
SHARED_SYMBOLS = ("__probelink_xray_process_1", "__probelink_xray_thread_1")
COMPILE_FLAGS = (
    *("-std=gnu2x", "-O2", "-Wall", "-Wextra", "-Wno-sign-compare", "-ffreestanding", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fno-stack-protector", "-fasynchronous-unwind-tables"),
)
FREESTANDING_COMPILE_FLAGS = ("-fno-pic", "-DFREESTANDING", "-DLOOKUP_THREADS_BY_TID")
FREESTANDING_LINK_FLAGS = ("-ffreestanding", "-nostdlib", "-static", "-fno-pic")


class Architecture(NamedTuple):
    """A processor architecture that the runtime supports."""

    name: str  # the base name of its .h and .S files in RUNTIME_DIRECTORY
    machine_pattern: str  # a regular expression for the first component of its target triples
    compile_flags: tuple[str, ...]  # these restrict the runtime to the registers that the trampolines save
    freestanding_link_flags: tuple[str, ...] = ()


ARCHITECTURES = (
    Architecture("x86_64", "x86_64|amd64", ("-mgeneral-regs-only",)),
    Architecture("aarch64", "aarch64|arm64", ("-mgeneral-regs-only", "-mno-outline-atomics")),
    Architecture("arm", r"arm(v[78]\w?)?", ("-march=armv7-a", "-marm", "-mno-implicit-float")),
    # V67 is the newest version that qemu 7 emulates, and later cores are backward compatible with it.
    Architecture("hexagon", "hexagon", ("-mv67", "-G0", "-DLOOKUP_THREADS_BY_TID"), ("-mv67", "-G0")),
)


def link_flags(
    target: str | None = None, *, freestanding: bool = False, hvx: bool = False, compiler: str = "clang"
) -> list[str]:
    """Return the clang flags that link probelink's runtime, instead of compiler-rt's, into an executable or a library.

    `target` is a Linux target triple, and defaults to the host. `freestanding` omits libc and adds startup code that
    calls `main`. `hvx` enables Hexagon's 128-byte vector registers and preserves them around handlers. `compiler` is
    the clang that compiles the runtime if it is not cached.
    """
    architecture = find_architecture(target or f"{platform.machine()}-{platform.system().lower()}")
    if hvx and architecture.name != "hexagon":
        raise ProbelinkError(f"--hvx requires a Hexagon target, but the target architecture is {architecture.name}")
    target_flags = [f"--target={target}"] if target else []
    if hvx:
        target_flags += ["-mhvx", "-mhvx-length=128b"]
    compile_flags = [*target_flags, *COMPILE_FLAGS, *architecture.compile_flags]
    compile_flags += FREESTANDING_COMPILE_FLAGS if freestanding else ["-fPIC"]

    flags = [*target_flags, "-fxray-instrument", "-fno-xray-link-deps", "-Wl,--build-id"]
    if not re.fullmatch(architecture.machine_pattern, platform.machine()):
        flags.append("-fuse-ld=lld")
    if freestanding:
        flags += [*FREESTANDING_LINK_FLAGS, *architecture.freestanding_link_flags]
    else:
        flags += ["-pthread", *(f"-Wl,--export-dynamic-symbol={symbol}" for symbol in SHARED_SYMBOLS)]
    for source_name in ("runtime.c", f"{architecture.name}.S"):
        flags += ["-Xlinker", str(build_runtime_object(source_name, compile_flags, compiler))]
    return flags


def find_architecture(triple: str) -> Architecture:
    """Return the architecture of the target `triple`. Raise ProbelinkError if the runtime does not support it."""
    machine, *components = triple.split("-")
    is_ilp32_abi = triple.endswith("32")  # as in x86_64-linux-gnux32 and aarch64-linux-gnu_ilp32
    for architecture in ARCHITECTURES:
        if re.fullmatch(architecture.machine_pattern, machine) and "linux" in components and not is_ilp32_abi:
            return architecture
    raise ProbelinkError(
        f"no XRay runtime for target {triple!r}: the runtime supports Linux targets such as x86_64-linux-gnu, "
        "aarch64-linux-gnu, arm-linux-gnueabihf and hexagon-unknown-linux-musl"
    )


def get_cache_directory() -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "probelink"
    return Path(os.environ.get("PROBELINK_CACHE") or default_directory).absolute() / "xray-runtime"


def build_runtime_object(source_name: str, compile_flags: list[str], compiler: str) -> Path:
    """Compile the runtime source file `source_name` unless its object file is cached, and return that file's path.

    The object file is renamed into the cache atomically, so parallel builds can call this function concurrently.
    """
    digest = hashlib.sha256(repr([compiler, *compile_flags]).encode())
    for source_path in sorted(RUNTIME_DIRECTORY.glob("*.[chS]")):
        digest.update(source_path.read_bytes())
    object_path = get_cache_directory() / f"{Path(source_name).stem}-{digest.hexdigest()[:16]}.o"
    if not object_path.exists():
        with ErrorContext(f"cannot write to {object_path.parent}"):
            object_path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=object_path.parent) as temporary_directory:
                temporary_path = Path(temporary_directory, object_path.name)
                source_path = RUNTIME_DIRECTORY / source_name
                run_compiler([compiler, *compile_flags, "-c", str(source_path), "-o", str(temporary_path)])
                temporary_path.replace(object_path)
    return object_path


def run_compiler(command: list[str]) -> None:
    with ErrorContext(f"cannot run {command[0]} to build the XRay runtime"):
        result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode:
        raise ProbelinkError(
            f"{command[0]} failed to compile the XRay runtime (exit status {result.returncode}):\n"
            f"{result.stderr.strip()}"
        )
