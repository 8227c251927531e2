"""`python -m examples.tutorial.prepare DIRECTORY` creates the tutorial's working directory.

The directory gets the tutorial's program, the Lua sources, and a minimal macOS SDK.
"""

import shutil
import sys
from pathlib import Path

from testkit import packages


def copy_sources(output_directory: Path) -> None:
    ignore_non_sources = shutil.ignore_patterns("testes", "manual")
    shutil.copytree(packages.fetch_lua_source(), output_directory / "lua", ignore=ignore_non_sources)
    # With a fixed hash seed, every run of a script makes the same function calls.
    with open(output_directory / "lua/luaconf.h", "a") as config_header:
        config_header.write("#define luai_makeseed(L) 0\n")
    for filename in ("app.c", "app.d"):
        shutil.copy(Path(__file__).with_name(filename), output_directory)


def create_sdk(sdk_directory: Path) -> None:
    (sdk_directory / "usr/lib").mkdir(parents=True)
    (sdk_directory / "usr/include").symlink_to(packages.fetch_macos_headers())
    shutil.copy(packages.fetch_zig_lib() / "libc/darwin/libSystem.tbd", sdk_directory / "usr/lib")


def main(output_directory: Path) -> None:
    copy_sources(output_directory)
    create_sdk(output_directory / "sdk")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
