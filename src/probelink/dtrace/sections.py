"""Builds the `__dof_` sections of a link: their names and sizes before layout, and their contents after layout."""

import os
lazy from collections.abc import Callable, Iterable, Sequence

from probelink.dtrace import limits, symbols
from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats import dof

type SiteReference = tuple[str, str, str]  # site symbol, symbol of the enclosing function, object name
type MetadataReference = tuple[str, str]  # stability or typedefs symbol, object name
type WarningHandler = Callable[[str], object]

SECTION_PREFIX = "__dof_"
# A section name has 16 bytes. The last one is reserved for a suffix that makes the name unique.
MAX_SECTION_STEM_LENGTH = 9
SITE_OFFSET_LIMIT = 1 << 31  # a site offset is a signed 32-bit integer


class DofSection:
    """The section of one provider. It is in `__TEXT`, has type S_DTRACE_DOF, and has no alignment, symbol or fixup."""

    def __init__(self, name: str, provider: dof.Provider, word_size: int) -> None:
        self.name = name
        self.word_size = word_size
        self.provider = provider  # each site is an index into the `sites` argument of `plan_sections`
        self.size = len(dof.write_dof(provider, word_size))

    def render(self, site_addresses: Sequence[int], section_address: int) -> bytes:
        """Return the contents of the section when it is located at `section_address`.

        `site_addresses` is parallel to the `sites` argument of `plan_sections`. Each element is the address of the
        site's relocation or island, without the Thumb bit.
        """

        def compute_offsets(site_indexes: list[int]) -> list[int]:
            offsets = [site_addresses[index] - section_address for index in site_indexes]
            self.check_site_offsets(offsets)
            return offsets

        def relocate_instance(instance: dof.Instance) -> dof.Instance:
            return dof.Instance(
                instance.function, compute_offsets(instance.sites), compute_offsets(instance.enabled_sites)
            )

        probes = [
            dof.Probe(probe.name, probe.arguments, [relocate_instance(instance) for instance in probe.instances])
            for probe in self.provider.probes
        ]
        return dof.write_dof(dof.Provider(self.provider.name, self.provider.attributes, probes), self.word_size)

    def check_site_offsets(self, offsets: list[int]) -> None:
        for offset in offsets:
            if not -SITE_OFFSET_LIMIT <= offset < SITE_OFFSET_LIMIT:
                message = f"the site at offset {offset:#x} is more than 2 GiB from section {self.name}"
                raise make_provider_error(self.provider.name, [message])
        if len(set(offsets)) < len(offsets):
            raise make_provider_error(self.provider.name, ["two sites of a probe have the same address"])


def plan_sections(
    sites: Sequence[SiteReference], metadata: Iterable[MetadataReference], word_size: int, warn: WarningHandler
) -> list[DofSection]:
    """Return one section for each provider that has a site, sorted by provider name.

    `sites` are the live sites in layout order. `metadata` has the stability and typedefs symbols of the objects that
    contain those sites. `word_size` is 4 or 8. Raise ProbelinkError if the kernel would reject a provider.
    """
    builders = group_sites_by_provider(sites, warn)
    for symbol, object_name in metadata:
        if builder := builders.get(symbols.get_provider_name(symbol)):
            builder.metadata_symbols.setdefault(symbol, object_name)
    diagnose_provider_count(len(builders), warn)
    sections = []
    for provider_name, section_name in assign_section_names(sorted(builders)).items():
        builder = builders[provider_name]
        provider = builder.build_provider()
        if messages := list(limits.check_provider(provider)):
            raise make_provider_error(provider_name, messages, builder.first_object_name)
        section = DofSection(section_name, provider, word_size)
        if messages := list(limits.check_dof_size(section.size)):
            raise make_provider_error(provider_name, messages)
        sections.append(section)
    return sections


def make_provider_error(provider_name: str, messages: list[str], object_name: str = "") -> ProbelinkError:
    prefix = f"{object_name}: " if object_name else ""
    return ProbelinkError(*(f"{prefix}DTrace provider {provider_name}: {message}" for message in messages))


def diagnose_provider_count(provider_count: int, warn: WarningHandler) -> None:
    """Raise ProbelinkError if `provider_count` exceeds the kernel's limit, and call `warn` if it exceeds dyld's."""
    for message in limits.check_provider_count(provider_count):
        raise ProbelinkError(message)
    if provider_count > limits.MAX_PROVIDERS_IN_SINGLE_IMAGE:
        warn(
            f"{provider_count} DTrace providers exceed dyld's limit of {limits.MAX_PROVIDERS_IN_SINGLE_IMAGE}, "
            "which applies when it loads only this image"
        )


def assign_section_names(provider_names: list[str]) -> dict[str, str]:
    """Return a unique section name for each of `provider_names`. Duplicates get the suffixes 0, 1 and so on."""
    section_names = {}
    use_counts: dict[str, int] = {}
    for provider_name in provider_names:
        base_name = SECTION_PREFIX + truncate_name(provider_name, MAX_SECTION_STEM_LENGTH)
        use_count = use_counts.get(base_name, 0)
        section_names[provider_name] = base_name + chr(ord("0") + use_count - 1) if use_count else base_name
        use_counts[base_name] = use_count + 1
    return section_names


def truncate_name(name: str, byte_count: int) -> str:
    return os.fsdecode(os.fsencode(name)[:byte_count])


def group_sites_by_provider(sites: Sequence[SiteReference], warn: WarningHandler) -> dict[str, ProviderBuilder]:
    builders: dict[str, ProviderBuilder] = {}
    decoded_symbols: dict[str, symbols.SiteSymbol] = {}
    for site_index, (symbol, function_symbol, object_name) in enumerate(sites):
        if not (target := decoded_symbols.get(symbol)):
            with ErrorContext(object_name):
                target = decoded_symbols[symbol] = symbols.SiteSymbol(symbol)
            builder = builders.setdefault(target.provider_name, ProviderBuilder(target.provider_name, object_name))
            builder.declare_probe(target, object_name, warn)
        builders[target.provider_name].add_site(target, function_symbol, site_index)
    return builders


class ProviderBuilder:
    """Accumulates the sites and metadata symbols of one provider from all objects."""

    def __init__(self, name: str, first_object_name: str) -> None:
        self.name = name
        self.first_object_name = first_object_name
        self.signatures: dict[str, tuple[list[str], str]] = {}  # probe name -> (argument types, object name)
        self.instances: dict[str, dict[str, dof.Instance]] = {}  # probe name -> function name -> instance
        self.metadata_symbols: dict[str, str] = {}  # symbol -> name of the first object that references it

    def declare_probe(self, target: symbols.SiteSymbol, object_name: str, warn: WarningHandler) -> None:
        """Record the probe that `target` refers to. If its signatures conflict, use the first one and call `warn`."""
        self.instances.setdefault(target.probe_name, {})
        if target.is_enabled:
            return
        signature = target.argument_types, object_name
        previous_types, previous_object_name = self.signatures.setdefault(target.probe_name, signature)
        if previous_types != target.argument_types:
            warn(
                f"DTrace probe {self.name}:::{target.probe_name} has argument types ({', '.join(previous_types)}) "
                f"in {previous_object_name} but ({', '.join(target.argument_types)}) in {object_name}; using the first"
            )

    def add_site(self, target: symbols.SiteSymbol, function_symbol: str, site_index: int) -> None:
        # Functions with the same truncated name share an instance, because the kernel would discard a duplicate.
        function_name = truncate_name(function_symbol.removeprefix("_"), limits.MAX_FUNCTION_NAME_LENGTH)
        instance = self.instances[target.probe_name].setdefault(function_name, dof.Instance(function_name, [], []))
        (instance.enabled_sites if target.is_enabled else instance.sites).append(site_index)

    def build_provider(self) -> dof.Provider:
        attributes = self.parse_metadata(symbols.STABILITY_PREFIX, symbols.parse_stability_symbol)
        typedef_names = self.parse_metadata(symbols.TYPEDEFS_PREFIX, symbols.parse_typedefs_symbol)
        return dof.Provider(self.name, attributes, self.build_probes(typedef_names))

    def build_probes(self, typedef_names: set[str]) -> list[dof.Probe]:
        """Return the probes in the order of Xcode's linker: sorted by name, with their instances in reverse order.

        A probe whose only live sites are is-enabled sites has no arguments.
        """
        probes = []
        for probe_name, instances in sorted(self.instances.items()):
            symbol_types, _ = self.signatures.get(probe_name, ([], ""))
            dof_types = [format_dof_type(symbol_type, typedef_names) for symbol_type in symbol_types]
            probes.append(dof.Probe(probe_name, dof_types, list(reversed(instances.values()))))
        return probes

    def parse_metadata[Value](self, prefix: str, parse_symbol: Callable[[str], Value]) -> Value:
        """Decode each metadata symbol that starts with `prefix` with `parse_symbol`, and return their common value.

        Decoded values are compared instead of symbol names, because a typedefs symbol can list its names in any order.
        """
        references = [(symbol, name) for symbol, name in self.metadata_symbols.items() if symbol.startswith(prefix)]
        if not references:
            message = f"no {prefix}{self.name} symbol; use the macros from `probelink dtrace header`, or -no_dtrace_dof"
            raise make_provider_error(self.name, [message], self.first_object_name)
        first_symbol, first_object_name = references[0]
        values = []
        for symbol, object_name in references:
            with ErrorContext(object_name):
                values.append(parse_symbol(symbol))
            if values[-1] != values[0]:
                conflict = f"{symbol} conflicts with {first_symbol} in {first_object_name}"
                raise make_provider_error(self.name, [f"{conflict}; compile both with the same header"], object_name)
        return values[0]


def format_dof_type(symbol_type: str, typedef_names: set[str]) -> str:
    """Return `symbol_type` without qualifiers, and with `int` substituted for each of `typedef_names`.

    The substitution is necessary because no symbol encodes the underlying type of a typedef.
    """
    tokens = [token for token in symbol_type.replace("*", " * ").split() if token not in symbols.QUALIFIERS]
    if not tokens or "(" in symbol_type:
        return symbol_type
    if tokens[0] not in symbols.TAG_KEYWORDS:  # a tag can have the same name as a typedef
        tokens = ["int" if token in typedef_names else token for token in tokens]
    return " ".join(tokens).replace("* ", "*")
