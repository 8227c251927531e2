"""Runs Mach-O programs on Linux. docs/test-loader.md describes the checks and the supported runtime features."""

from testkit.loader.image import LoadError
from testkit.loader.lua import run_lua_tests
from testkit.loader.runner import Result, run
from testkit.loader.traps import Hit, Trap

__all__ = ["Hit", "LoadError", "Result", "Trap", "run", "run_lua_tests"]
