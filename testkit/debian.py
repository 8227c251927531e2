"""Downloads Debian packages by name, through a private apt index."""

import tarfile
from functools import partial

from testkit.packages import get_cached_directory
from testkit.tools import run

DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def get_debian_mirror(suite):
    """Return the URL of the mirror from which apt is configured to fetch `suite`."""
    label = "Debian-Security" if suite.endswith("-security") else "Debian"
    return run("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}").stdout.split()[0]


def format_apt_options(index_directory):
    """Return the options that make apt use the package index in `index_directory` instead of the system's index."""
    settings = {
        "Etc::SourceList": index_directory / "sources.list",
        "Etc::SourceParts": "-",
        "State::Lists": index_directory / "lists",
        "Cache": index_directory,
    }
    return [f"-oDir::{name}={value}" for name, value in settings.items()]


def download_package_index(entry_type, suite, index_directory):
    """Download the index of `suite` into `index_directory`. `entry_type` is "deb" or "deb-src"."""
    (index_directory / "lists/partial").mkdir(parents=True)
    source_entry = f"{entry_type} [signed-by={DEBIAN_KEYRING}] {get_debian_mirror(suite)} {suite} main\n"
    (index_directory / "sources.list").write_text(source_entry)
    run("apt-get", *format_apt_options(index_directory), "update", "--error-on=any")


def download_debian_source(package, directory, suite="bookworm"):
    """Download the source package `package` of `suite` into `directory`, and return its upstream tarball's path."""
    download_index = partial(download_package_index, "deb-src", suite)
    index_directory = get_cached_directory(f"debian-source-index-{suite}", download_index)
    run("apt-get", *format_apt_options(index_directory), "source", "--download-only", package, cwd=directory)
    return next(directory.glob("*.orig.tar.*[z2]"))


def download_debian_binaries(packages, directory, suite):
    """Download the binary packages `packages` of `suite`, without their dependencies, and return their paths."""
    download_index = partial(download_package_index, "deb", suite)
    index_directory = get_cached_directory(f"debian-binary-index-{suite}", download_index)
    qualified_names = [f"{package}/{suite}" for package in packages]
    run("apt-get", *format_apt_options(index_directory), "download", *qualified_names, cwd=directory)
    return sorted(directory.glob("*.deb"))


def fetch_debian_source_file(package, member_path):
    """Return a cached copy of the file `member_path` from the upstream tarball of the source package `package`."""
    filename = member_path.rpartition("/")[2]

    def extract_file(directory):
        with tarfile.open(download_debian_source(package, directory)) as tarball:
            member = next(member for member in tarball if member.name.endswith("/" + member_path))
            contents = tarball.extractfile(member).read()
        for download_path in directory.iterdir():
            download_path.unlink()
        (directory / filename).write_bytes(contents)

    return get_cached_directory(f"debian-{package}-{filename}", extract_file) / filename
