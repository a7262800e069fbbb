"""Runs the code in the docs, block by block, as a reader would."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def follow(page, place):
    """Run each block. A Python block that starts with a path in a comment is saved there instead."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), flags=re.DOTALL | re.MULTILINE)
    output = ""
    for language, code in blocks:
        if language == "sh":
            output += place.run(code)
        elif named := re.match(r"# (\S+\.py)\n", code):
            (place.folder / named[1]).write_text(code)
        elif language == "python":
            (place.folder / "snippet.py").write_text(code)
            output += place.run("python snippet.py")
    return output


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_vendors_guide_leads_to_a_support_matrix(clean_place):
    assert "/opt/zeta/lib/libzeta.so.1" in follow("vendor-guide.md", clean_place)
    (run,) = json.loads((clean_place.folder / "report.json").read_text())["runs"]
    assert sum(case["verdict"] == "pass" for case in run["cases"]) > 1000
    assert "all_reduce" in (clean_place.folder / "acme/SUPPORT.md").read_text()
    script = "import torch, accel_plugins as a; a.init_process_group('acme'); print(a.get_communicator())"
    assert "FastCommunicator" in clean_place.run(f'python -c "{script}"')


@pytest.mark.slow
def test_the_autodetection_page_runs(clean_place):
    assert "1 rank(s) on cpu, through gloo" in follow("autodetection.md", clean_place)


@pytest.mark.slow
def test_the_api_references_example_runs(clean_place):
    assert "create_group(" in (DOCS / "api.md").read_text()
    follow("api.md", clean_place)  # the example asserts its own result


def test_the_readmes_backend_passes(clean_place):
    assert " pass" in follow("../README.md", clean_place)


@pytest.mark.slow
@pytest.mark.skipif(
    not find_spec("torch.distributed.flight_recorder"), reason="this torch has no torchfrtrace"
)
def test_the_debugging_page_runs(clean_place):
    assert "rank 1: all_reduce(float32[5], op=SUM)" in follow("debugging.md", clean_place)
