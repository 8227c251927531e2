"""Rules, and the findings that report their violations."""

from collections.abc import Iterator
from dataclasses import dataclass
lazy from typing import Literal

from probelink.named_tuples import NamedTuple

type Severity = Literal["error", "warning"]
type Violations = Iterator[Violation]

DYLD_REFUSES = "dyld refuses to load the image"
KERNEL_REFUSES = "the kernel refuses to run the executable"


@dataclass(frozen=True)
class Finding:
    """A violation of `rule`. `message` gives the value, and `effect` says what happens on a Mac."""

    path: str
    architecture: str  # empty if the finding is about the whole file
    rule: str
    severity: Severity
    message: str
    effect: str


@dataclass(frozen=True)
class CheckedImage:
    path: str
    architecture: str
    file_type: str  # "executable", "dylib", "bundle", or "other" for a file that dyld does not load


@dataclass(frozen=True)
class Report:
    images: list[CheckedImage]
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


class Violation(NamedTuple):
    """A finding without its file and architecture."""

    rule: str
    severity: Severity
    message: str
    effect: str


class Rule(NamedTuple):
    name: str
    severity: Severity
    effect: str

    def report(self, message: str, effect: str = "") -> Violation:
        """Return a violation of this rule. A nonempty `effect` replaces the rule's own."""
        return Violation(self.name, self.severity, message, effect or self.effect)

    def report_warning(self, message: str, effect: str) -> Violation:
        """Return a violation of this rule that the system tolerates in this image."""
        return Violation(self.name, "warning", message, effect)


RULES: dict[str, Rule] = {}  # by name; each module of rules adds its own when it is imported


def define_rule(name: str, effect: str, severity: Severity = "error") -> Rule:
    RULES[name] = Rule(name, severity, effect)
    return RULES[name]
