"""Registers the kernels with setuptools. `python setup.py build_ext --inplace` rebuilds the changed ones."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))
from kernel_build.command import BuildKernels, list_extensions

setup(ext_modules=list_extensions(), cmdclass={"build_ext": BuildKernels})
