"""Identifies and prunes the ThinLTO cache. LLVM reads and writes its entries."""

import os
import time
from _blake2 import blake2b
lazy from contextlib import suppress

from probelink.errors import ErrorContext, ProbelinkError
from probelink.linker.options.settings import INFINITE_PRUNE_INTERVAL
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.options.settings import Options

LINK_ENTRY_PREFIX = ".llvmcache-link-"  # see `link_cache.py`
ENTRY_PREFIXES = (LINK_ENTRY_PREFIX, "llvmcache-", "Thin-")  # the last is that of an entry that was not completed
TIMESTAMP_NAME = "llvmcache.timestamp"  # its modification time is that of the last pruning, by any linker
MAX_PERCENTAGE = 100
MAX_DIGIT_COUNT = 18
DIGEST_SIZE = 8
TIME_UNITS = {"s": 1, "m": 60, "h": 3600}
# For each key of a policy: the multiplier of each unit suffix, and LLVM's default value.
POLICY_KEYS = {
    "prune_interval": (TIME_UNITS, 20 * 60),
    "prune_after": (TIME_UNITS, 7 * 24 * 3600),
    "cache_size": ({"%": 1}, 75),
    "cache_size_bytes": ({"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}, 0),
    "cache_size_files": ({"": 1}, 1_000_000),
}

type CachePolicy = dict[str, int]


def parse_cache_policy(terms: list[str]) -> CachePolicy:
    policy = {key: default for key, (_, default) in POLICY_KEYS.items()}
    policy.update(parse_policy_term(term) for term in terms if term)
    return policy


def parse_policy_term(term: str) -> tuple[str, int]:
    """Return the key and the value of `term`, which has the form KEY=NUMBER[UNIT]."""
    key, _, text = term.partition("=")
    unit = text.lstrip("0123456789")
    number, (multipliers, _) = text.removesuffix(unit), POLICY_KEYS.get(key, ({}, 0))
    if unit.lower() not in multipliers or not 0 < len(number) <= MAX_DIGIT_COUNT:
        raise ProbelinkError(
            f"the LTO cache policy {term!r} is not valid: expected KEY=NUMBER[UNIT], "
            f"where KEY is one of {', '.join(POLICY_KEYS)}"
        )
    if key == "cache_size" and int(number) > MAX_PERCENTAGE:
        raise ProbelinkError(f"the LTO cache policy {term!r} is not valid: the maximum is {MAX_PERCENTAGE}%")
    return key, int(number) * multipliers[unit.lower()]


def compute_options_digest(options: Options) -> str:
    """Return a digest of the options that can change the code but that LLVM's cache keys omit, or "" if none is set."""
    input_paths = [*options.pass_plugins, *([] if options.generate_cs_profile else [options.cs_profile_path])]
    input_paths += [option.rpartition("=")[2] for option in options.llvm_options]  # a value may name a profile
    settings = (
        options.llvm_options,
        options.pass_plugins,
        options.generate_cs_profile,
        options.cs_profile_path,
        [describe_file(path) for path in input_paths if os.path.isfile(path)],
    )
    return blake2b(ascii(settings).encode(), digest_size=DIGEST_SIZE).hexdigest() if any(settings) else ""


def describe_file(path: str) -> tuple[int, int]:
    """Return the size and the modification time of the file at `path`, which change if its contents do."""
    with ErrorContext(path):
        status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def prune_cache(ctx: LinkContext, directory: str, policy: CachePolicy, used_sizes: list[int]) -> None:
    """Apply `policy` to the cache in `directory`. `used_sizes` has the size of each entry that this link used."""
    with ErrorContext(f"cannot prune the ThinLTO cache {directory}"):
        if not start_pruning(directory, policy["prune_interval"]):
            return
        entries = list_entries(directory)
        total_size, entry_count = sum(size for _, size, _ in entries), len(entries)
        max_size, max_count = compute_size_limit(directory, policy, total_size), policy["cache_size_files"]
    expiration_time = time.time() - policy["prune_after"] if policy["prune_after"] else 0
    # Expired entries come first. Then come the entries of whole links, which duplicate the others.
    entries.sort(key=lambda entry: (entry[0] >= expiration_time, LINK_ENTRY_PREFIX not in entry[2], entry))
    for access_time, size, path in entries:
        if access_time >= expiration_time and total_size <= max_size and not 0 < max_count < entry_count:
            break
        with suppress(OSError):  # another link may have removed the entry
            os.unlink(path)
        total_size, entry_count = total_size - size, entry_count - 1
    if 0 < max_count < len(used_sizes):
        report_small_cache(ctx, "number of files", len(used_sizes), max_count)
    if sum(used_sizes) > max_size:
        report_small_cache(ctx, "total size of the files", sum(used_sizes), max_size)


def start_pruning(directory: str, interval: int) -> bool:
    """Return whether `interval` seconds have passed since the last pruning, and if so, record a new one."""
    timestamp_path = os.path.join(directory, TIMESTAMP_NAME)
    try:
        age = time.time() - os.stat(timestamp_path).st_mtime
    except FileNotFoundError:
        age = INFINITE_PRUNE_INTERVAL
    if interval and age <= interval:
        return False
    try:
        os.close(os.open(timestamp_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    except OSError:  # a read-only cache can be used, but not pruned
        return False
    return True


def list_entries(directory: str) -> list[tuple[float, int, str]]:
    """Return the access time, the size and the path of each cache entry."""
    entries = []
    for name in os.listdir(directory):
        if name.startswith(ENTRY_PREFIXES):
            try:
                status = os.stat(path := os.path.join(directory, name))
            except FileNotFoundError:
                continue
            entries.append((status.st_atime, status.st_size, path))
    return entries


def compute_size_limit(directory: str, policy: CachePolicy, total_size: int) -> int:
    file_system = os.statvfs(directory)
    available_size = total_size + file_system.f_bfree * file_system.f_frsize
    relative_limit = available_size * (policy["cache_size"] or MAX_PERCENTAGE) // MAX_PERCENTAGE
    return min(relative_limit, policy["cache_size_bytes"] or relative_limit)


def report_small_cache(ctx: LinkContext, quantity: str, value: int, limit: int) -> None:
    """Warn that the cache cannot hold one link. This does not concern the output, so it is never fatal."""
    if not ctx.options.suppress_warnings:
        ctx.on_warning(
            f"ThinLTO cache pruning happens since the {quantity} of this link ({value}) exceeds the limit ({limit}); "
            "raise it with --thinlto-cache-policy"
        )
