"""The API of `probelink order`: computes order files for linked images, and diagnoses unresolved profile names."""

from dataclasses import dataclass
lazy from collections.abc import Callable, Sequence

from probelink.columns.threads import ThreadPool
from probelink.formats.binary import open_binary
from probelink.formats.profdata import Profile, read_profile
from probelink.order.coverage import Coverage, count_references
from probelink.order.images.diagnosis import Unresolved, diagnose_unresolved_names
from probelink.order.images.layout import ImageOrder
from probelink.xray.first_calls import first_call_traces, is_xray_log
lazy from probelink.files import StrPath

__all__ = ["ImageOrder", "Ordering", "Unresolved", "order_images", "read_traces"]


@dataclass
class Ordering:
    """The result of `order_images`."""

    profile: Profile
    reference_counts: list[int]  # by index in `profile.names`
    images: list[ImageOrder]
    coverage: Coverage  # a name is resolved if any image defines it
    unresolved: list[Unresolved]  # the names that no image defines, most referenced first

    def find_names_in_other_images(self, image: ImageOrder) -> dict[str, list[str]]:
        """Map each name that resolves in other images, but not in `image`, to the paths of those images."""
        return {
            name: paths
            for name_index, name in enumerate(self.profile.names)
            if not image.nodes_by_name[name_index]
            and (paths := [other_image.path for other_image in self.images if other_image.nodes_by_name[name_index]])
        }


def read_traces(
    paths: Sequence[StrPath], instr_maps: Sequence[StrPath] = (), warnings: list[str] | None = None
) -> Profile:
    """Return the combined traces of the temporal profiles and XRay logs in `paths`.

    A log from LLVM's XRay runtime requires the instrumented binaries, as `instr_maps`. Warnings about incomplete logs,
    such as a truncated one, are appended to `warnings`.
    """
    profiles = [
        Profile((1, trace) for trace in first_call_traces(path, instr_maps, warnings))
        if is_xray_log(path)
        else read_profile(path)
        for path in paths
    ]
    if len(profiles) == 1:
        return profiles[0]
    return Profile(
        (weight, map(profile.names.__getitem__, trace))
        for profile in profiles
        for weight, trace in zip(profile.weights, profile.traces, strict=True)
    )


def order_images(
    profile: Profile,
    paths: Sequence[StrPath],
    *,
    architecture: str | None = None,
    page_size: int | None = None,
    progress: Callable[[str], object] = lambda description: None,
) -> Ordering:
    """Compute the startup order of the functions of each Mach-O or ELF image in `paths`.

    `architecture` selects the slice of a universal file. `page_size` defaults to that of each image's platform.
    `progress` is called with a description at the start of each step.
    """
    reference_counts = count_references(profile)
    images = []
    for path in paths:
        progress(f"Ordering {path}")
        images.append(ImageOrder(open_binary(path, architecture), profile, reference_counts, page_size, ThreadPool()))
    progress("Diagnosing unresolved names")
    is_resolved = [any(image.nodes_by_name[index] for image in images) for index in range(len(profile.names))]
    unresolved_counts = {
        name: reference_counts[index] for index, name in enumerate(profile.names) if not is_resolved[index]
    }
    unresolved = diagnose_unresolved_names(unresolved_counts, images)
    return Ordering(profile, reference_counts, images, Coverage(reference_counts, is_resolved), unresolved)
