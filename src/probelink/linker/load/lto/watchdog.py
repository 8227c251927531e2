"""A script that cleans up after a linker that was killed. It imports nothing from probelink.

It leads the process group of the LLVM programs, and its standard input is a pipe that only the linker can write to.
The pipe reaches its end when the linker exits for any reason, including SIGKILL. This needs no facility of the host
system. If the linker finishes with the workspace first, it kills this process.
"""

import os
import sys
lazy import shutil
lazy import signal

STDIN = 0
OWN_PROCESS_GROUP = 0
REMOVAL_ATTEMPT_COUNT = 3  # a program that has not yet received its signal can create another file


def clean_up_after_linker(directory: str) -> None:
    os.read(STDIN, 1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.kill(OWN_PROCESS_GROUP, signal.SIGTERM)
    for _ in range(REMOVAL_ATTEMPT_COUNT):
        shutil.rmtree(directory, ignore_errors=True)
    os.kill(OWN_PROCESS_GROUP, signal.SIGKILL)


if __name__ == "__main__":
    clean_up_after_linker(sys.argv[1])
