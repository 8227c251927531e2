"""Checks a provider against the limits of the macOS kernel, which rejects an invalid provider without a diagnostic.

Each `check_` function yields one error message for each violation.
"""

import os
lazy from collections.abc import Iterator

from probelink.formats import dof

MAX_PROVIDERS_PER_PROCESS = 64
# dyld's DOF buffer has 16 more entries than the number of images that it is loading.
MAX_PROVIDERS_IN_SINGLE_IMAGE = 17
MAX_DOF_SIZE = 512 * 1024 - 1
MAX_PROVIDER_NAME_LENGTH = 53  # the kernel appends a process ID of up to ten digits
MAX_PROBE_NAME_LENGTH = 63
MAX_FUNCTION_NAME_LENGTH = 127
MAX_TYPE_NAME_LENGTH = 127
RESERVED_PROVIDER_NAMES = ("pid", "objc", "oneshot")


def check_name_length(description: str, name: str, max_length: int) -> Iterator[str]:
    if (length := len(os.fsencode(name))) > max_length:
        yield f"{description} is {length} bytes long, which exceeds the kernel limit of {max_length}"


def check_provider_name(name: str) -> Iterator[str]:
    yield from check_name_length("the provider name", name, MAX_PROVIDER_NAME_LENGTH)
    if name[-1:].isdigit():
        yield "the provider name ends in a digit, which DTrace would parse as part of the process ID"
    if name in RESERVED_PROVIDER_NAMES:
        yield "the provider name is reserved by the kernel"


def check_probe(probe: dof.Probe) -> Iterator[str]:
    yield from check_name_length(f"the name of probe {probe.name}", probe.name, MAX_PROBE_NAME_LENGTH)
    if (argument_count := len(probe.arguments)) > dof.MAX_ARGUMENT_COUNT:
        yield f"probe {probe.name} has {argument_count} arguments, which exceeds the limit of {dof.MAX_ARGUMENT_COUNT}"
    for index, type_name in enumerate(probe.arguments):
        yield from check_name_length(
            f"the type of args[{index}] of probe {probe.name}", type_name, MAX_TYPE_NAME_LENGTH
        )
    for instance in probe.instances:
        if (site_count := max(len(instance.sites), len(instance.enabled_sites))) > dof.MAX_SITE_COUNT:
            yield (
                f"probe {probe.name} has {site_count} sites in function {instance.function}, "
                f"which exceeds the limit of {dof.MAX_SITE_COUNT}"
            )


def check_provider(provider: dof.Provider) -> Iterator[str]:
    yield from check_provider_name(provider.name)
    for probe in provider.probes:
        yield from check_probe(probe)


def check_dof_size(dof_size: int) -> Iterator[str]:
    if dof_size > MAX_DOF_SIZE:
        yield (
            f"the DOF size of {dof_size} bytes exceeds the kernel limit of {MAX_DOF_SIZE}; "
            "split the provider into several providers"
        )


def check_provider_count(provider_count: int) -> Iterator[str]:
    if provider_count > MAX_PROVIDERS_PER_PROCESS:
        yield f"{provider_count} DTrace providers exceed the kernel limit of {MAX_PROVIDERS_PER_PROCESS} per process"
