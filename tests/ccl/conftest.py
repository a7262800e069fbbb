import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")

    def build(name):
        library = folder / f"lib{name}.so"
        if not library.exists():
            source = Path(__file__).with_name(f"{name}.c")
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-fwrapv", "-pthread", source, "-o", library], check=True
            )
        return str(library)

    return build


@pytest.fixture
def library(build_library):
    """The stand-in library, which exports both NCCL's spellings and odd ones."""
    return build_library("reordered")
