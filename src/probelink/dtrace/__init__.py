"""DTrace static probes: provider files, probe sites and DOF sections."""
