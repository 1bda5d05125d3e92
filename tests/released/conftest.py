"""The released versions, taken from git's history."""

import subprocess
from pathlib import Path

import pytest

RELEASES = {1: "8eaec558f628741cb7fe10153160c2c6850f90f0", 2: "40f3f471305ee58f82dcbe9e7e76c09e623c5842"}


@pytest.fixture(scope="session")
def checkout(once):
    """Return the files of the release that wrote a format. With the folder on PYTHONPATH, it is `wsi_pipeline`."""
    git = ["git", "-C", Path(__file__).parents[2]]

    def of(format):
        commit = RELEASES[format]
        if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
            pytest.skip(f"needs a clone with the history back to {commit[:7]}")

        def fill(root):
            archive = subprocess.run([*git, "archive", commit], stdout=subprocess.PIPE, check=True).stdout
            subprocess.run(["tar", "-x"], input=archive, cwd=root, check=True)
            package = (root / "pipeline").rename(root / "wsi_pipeline")
            for name in ("stages", "workflows"):
                (root / name).rename(package / name)

        return once(f"release-{format}", fill)

    return of
