"""Converts perf samples of a binary built with pseudo probes into a sample profile."""

from probelink.pseudo.profgen.generator import build_profile, write_profile
from probelink.pseudo.profgen.options import Options
from probelink.pseudo.profgen.samples import Samples, read_samples

__all__ = ["Options", "Samples", "build_profile", "read_samples", "write_profile"]
