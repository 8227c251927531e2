"""The input and the result of segment layout."""

lazy from collections.abc import Sequence

lazy from probelink.linker.bind.deferred.activation import LazyActivation
lazy from probelink.linker.model.files import Dylib
lazy from probelink.linker.model.ids import AtomId
lazy from probelink.linker.model.segments import OutputSection, Segment
lazy from probelink.linker.symbols.definitions import Boundary
lazy from probelink.linker.symbols.entry_point import EntryPoint


class ImageProperties:
    """The results of earlier phases that determine the segments and the load commands."""

    def __init__(
        self,
        cpusubtype: int,
        entry: EntryPoint,
        is_pie: bool,
        dylibs: list[Dylib],
        boundaries: dict[AtomId, Boundary],
        lazy_dylibs: Sequence[LazyActivation] = (),
    ) -> None:
        self.cpusubtype, self.entry = cpusubtype, entry
        self.is_pie = is_pie  # also true for a dylib or a bundle
        self.dylibs = dylibs  # the dylibs that have a load command, in ordinal order
        self.lazy_dylibs = lazy_dylibs  # each has an LC_LAZY_LOAD_DYLIB_INFO command instead, and no ordinal
        self.boundaries = boundaries


class Layout:
    """The segments of the output, with their addresses and file offsets."""

    def __init__(self, image: ImageProperties, segments: list[Segment]) -> None:
        self.image, self.segments = image, segments
        self.header_size = 0  # the size of the Mach-O header, the load commands and their padding
        self.image_base = 0

    @property
    def sections(self) -> list[OutputSection]:
        """The sections of all segments, in output order."""
        return [section for segment in self.segments for section in segment.sections]

    @property
    def text_segment(self) -> Segment:
        return next(segment for segment in self.segments if segment.name == "__TEXT")
