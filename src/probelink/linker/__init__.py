"""The Mach-O linker. `pipeline.py` shows the whole link."""
