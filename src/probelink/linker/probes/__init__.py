"""Processes the DTrace, XRay and pseudo probes in the inputs."""
