"""Caches all objects of the last link of an output, so that a link whose bitcode has not changed runs no back end.

Even if LLVM finds every ThinLTO object in its own cache, it analyzes the whole program and compiles the full LTO code.
An entry has the key, the size of each task's object, and the objects. A task without an object has size 0.
"""

import os
from _blake2 import blake2b
from struct import Struct

from probelink.errors import ProbelinkError
from probelink.files import AtomicFile
from probelink.linker.load.lto.backend import FIRST_THIN_TASK, create_directory
from probelink.linker.load.lto.cache import LINK_ENTRY_PREFIX, compute_options_digest, describe_file
from probelink.linker.load.lto.messages import requests_log
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.backend import Resolutions
lazy from probelink.linker.options.settings import Options

FORMAT_VERSION = 1
KEY_SIZE = 32
NAME_DIGEST_SIZE = 8
OBJECT_ALIGNMENT = 16
REPORT_WORDS = ("remarks", "stats", "output")  # an option of LLVM with one of these words may write a file

type ObjectRange = tuple[int, int]  # the offset in the input space, and the size


def can_cache_link(options: Options) -> bool:
    """Return whether there is a cache, and the objects are all that `options` request from the back end."""
    writes_files = options.save_temps or options.emit_llvm or options.thinlto_index_only or options.emit_thinlto_indexes
    writes_reports = any(word in option for option in options.llvm_options for word in REPORT_WORDS)
    return bool(options.lto_cache_directory) and not (writes_files or writes_reports or requests_log(options))


def compute_link_key(ctx: LinkContext, backend_path: str, resolutions: Resolutions) -> bytes:
    options, modules = ctx.options, list(resolutions)
    digests = [b""] * len(modules)

    def hash_module(index: int) -> None:
        digests[index] = blake2b(modules[index].contents, digest_size=KEY_SIZE).digest()

    ctx.threads.run_indexed(hash_module, len(modules))
    settings = (
        (FORMAT_VERSION, backend_path, describe_file(backend_path), compute_options_digest(options)),
        (options.lto_level, options.lto_codegen_level, options.cpu, options.lto_passes, options.warn_profile_mismatch),
        [(module.identifier, len(resolutions[module])) for module in modules],
    )
    return blake2b(b"".join([ascii(settings).encode(), *digests, *resolutions.values()]), digest_size=KEY_SIZE).digest()


class LinkCacheEntry:
    def __init__(self, ctx: LinkContext, backend_path: str, resolutions: Resolutions) -> None:
        self.ctx, self.key = ctx, compute_link_key(ctx, backend_path, resolutions)
        output_name = os.fsencode(f"{ctx.target.name} {os.path.abspath(ctx.options.final_output)}")
        name_digest = blake2b(output_name, digest_size=NAME_DIGEST_SIZE).hexdigest()
        self.path = os.path.join(ctx.options.lto_cache_directory, LINK_ENTRY_PREFIX + name_digest)
        task_count = FIRST_THIN_TASK + sum(module.file.is_thin for module in resolutions)
        self.header = Struct(f"<{KEY_SIZE}s{task_count}Q{8 * (task_count % 2)}x")  # padded to OBJECT_ALIGNMENT

    def load_objects(self) -> list[ObjectRange]:
        """Add the cached objects to the input space, and return the range of each task's. A miss returns no ranges."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                header = os.pread(file.fileno(), self.header.size, 0).ljust(self.header.size, b"\0")
                key, *sizes = self.header.unpack(header)
                file_size = self.header.size + sum(size + -size % OBJECT_ALIGNMENT for size in sizes)
                if key != self.key or file_size != os.fstat(file.fileno()).st_size:
                    return []
                start = self.ctx.input_space.add_file(file.fileno(), file_size) + self.header.size
        except OSError:
            return []
        ranges = []
        for size in sizes:
            ranges.append((start, size))
            start += size + -size % OBJECT_ALIGNMENT
        return ranges

    def store_objects(self, ranges: list[ObjectRange]) -> None:
        """Replace the entry. A cache that is read-only or full does not fail the link."""
        try:
            create_directory(os.path.dirname(self.path))
            with AtomicFile(self.path) as file:
                file.write(self.header.pack(self.key, *(size for _, size in ranges)))
                for start, size in ranges:
                    file.writelines([self.ctx.input_space.view[start : start + size], bytes(-size % OBJECT_ALIGNMENT)])
        except ProbelinkError:
            return
