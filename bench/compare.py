"""Compares the link times of the working tree with those of a commit. The exit status is 1 if a workload slowed.

Each ratio is the working tree's time divided by the commit's, so a ratio above 1 means that the working tree is slower.
"""

import argparse
import os
import sys
import sysconfig
import tempfile
import venv
from functools import partial
from pathlib import Path

from bench.workloads import add_workload_arguments, get_workload_directory, parse_workload_arguments
from testkit import packages
from testkit.regressions import MIN_RUN_COUNT, format_change_table, list_regressions
from testkit.timing import Measurement, measure_commands
from testkit.tools import REPOSITORY_ROOT, run

run_git = partial(run, "git", cwd=REPOSITORY_ROOT)


def snapshot_working_tree() -> str:
    """Return the hash of a Git tree with the working tree's files that are not ignored. The index is not changed."""
    with tempfile.TemporaryDirectory() as directory:
        env = {**os.environ, "GIT_INDEX_FILE": f"{directory}/index"}
        run_git("read-tree", "HEAD", env=env)
        run_git("add", "--all", env=env)
        return run_git("write-tree", env=env).stdout.strip()


def build_wheel(tree_hash: str, build_directory: Path) -> Path:
    run_git("archive", "--output", build_directory / "source.tar", tree_hash)
    run("tar", "-xf", "source.tar", cwd=build_directory)
    # This default is the cache of scripts/setup, which already has the working tree's kernels.
    kernel_cache = Path(os.environ.get("PROBELINK_KERNEL_CACHE", REPOSITORY_ROOT / "build/kernel-cache")).absolute()
    env = {**os.environ, "PROBELINK_KERNEL_CACHE": str(kernel_cache), "PYTHONPATH": ""}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ".", cwd=build_directory, env=env)
    return next(build_directory.glob("*.whl"))


def install_tree(tree_hash: str) -> Path:
    """Return the `ld64.probelink` of a cached virtual environment in which the Git tree `tree_hash` is installed."""

    def create_environment(prefix: Path) -> None:
        print(f"installing tree {tree_hash} into {prefix}", file=sys.stderr)
        venv.create(prefix, symlinks=True)
        with tempfile.TemporaryDirectory() as build_directory:
            wheel_path = build_wheel(tree_hash, Path(build_directory))
            pip_options = [
                "--python",
                prefix / "bin/python",
                "install",
                "--no-deps",
                "--no-index",
                "--ignore-installed",
            ]
            run(sys.executable, "-m", "pip", *pip_options, wheel_path)
        # The dependencies come from this interpreter's environment.
        (site_directory,) = prefix.glob("lib/*/site-packages")
        (site_directory / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    cache_key = f"installation-{sys.implementation.cache_tag}-{tree_hash}"
    return packages.get_cached_directory(cache_key, create_environment) / "bin/ld64.probelink"


def time_pair(workload: str, linker_paths: list[Path], options: argparse.Namespace) -> tuple[Measurement, Measurement]:
    print(f"timing {workload}", file=sys.stderr)
    # A release without an isolating launcher would import the package from PYTHONPATH instead of its installation.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as output_directory:
        commands = {
            name: [linker_path, "@link.rsp", *options.flags, "-o", Path(output_directory, name)]
            for name, linker_path in zip(("old", "new"), linker_paths, strict=True)
        }
        measurements = measure_commands(commands, options.runs, get_workload_directory(workload), env)
    return measurements["old"], measurements["new"]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench compare", description=__doc__)
    parser.add_argument("commit", metavar="COMMIT", help="the Git revision to compare the working tree with")
    add_workload_arguments(parser, default_run_count=21)
    options = parse_workload_arguments(parser, arguments, MIN_RUN_COUNT)
    commit_tree = run_git("rev-parse", "--verify", "--end-of-options", f"{options.commit}^{{tree}}", check=False)
    if commit_tree.returncode:
        parser.error(f"unknown commit: {options.commit}")
    linker_paths = [install_tree(commit_tree.stdout.strip()), install_tree(snapshot_working_tree())]
    results = {workload: time_pair(workload, linker_paths, options) for workload in options.workloads}
    print(format_change_table(results))
    if regressions := list_regressions(results):
        print(f"slower than {options.commit}, or failed: {', '.join(regressions)}", file=sys.stderr)
    return 1 if regressions else 0
