"""The link-time interface of a dynamic library, which is read from a dylib or from a text-based stub."""


class DylibInterface:
    """The identity and exports of a library for one target."""

    def __init__(self, install_name: str) -> None:
        self.install_name = install_name
        self.architecture = ""  # that of the dylib, or of the selected target of the stub
        self.current_version = self.compatibility_version = 0
        self.platforms: dict[int, int] = {}  # the minimum OS version of each platform, or 0 if it is unknown
        # Each export list is a concatenation of NUL-terminated names.
        self.exports = self.weak_exports = self.thread_local_exports = self.weak_thread_local_exports = b""
        self.flat_imports = b""  # the undefined symbols of a flat-namespace library, in the same form
        self.reexports: list[str] = []  # install names
        self.dependencies: list[str] = []  # the install names of its other dependencies; a stub does not list them
        # Whether the library predates LC_REEXPORT_DYLIB, and re-exports each dependency that names it as its umbrella.
        self.reexports_subframeworks = False
        self.rpaths: list[str] = []
        self.allowable_clients: list[str] = []
        self.umbrella = ""
        self.app_extension_safe = True
        self.dead_strippable = False
