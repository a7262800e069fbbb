import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main

TEMPLATES = ["transport", "ccl", "native"]
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["new", *arguments])


def passed_cases(report):
    (run,) = json.loads(report.read_text())["runs"]
    return [case for case in run["cases"] if case["verdict"] == "pass"]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize(("template", "limit"), [("transport", 110), ("ccl", 40), ("native", 40)])
def test_a_package_is_complete_short_and_tidy(new, template, limit, device):
    assert new("my_ccl", "--template", template, "--device", device).exit_code == 0
    backend = Path("my_ccl/src/accel_my_ccl/backend.py").read_text()
    assert len(backend.splitlines()) < limit
    assert "REPLACE" in backend
    assert f'device_type = "{device}"' in backend
    for name in ("README.md", "tests/test_conformance.py", ".github/workflows/conformance.yml"):
        assert "my_ccl" in Path("my_ccl", name).read_text()
    for check in (["check", "--select", "E,F,B,UP"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *check, "--line-length", "110", "my_ccl"], check=True)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.slow
def test_a_generated_wheel_installs_and_moves_data(clean_place, template):
    clean_place.run(
        f"""
        accel-plugins new acme --template {template} 2> warnings
        test ! -s warnings
        pip install ./acme
        rm -r acme
        accel-plugins test --backend acme --world-size 3 -k "int64 and (all_reduce or all_to_all)" --json out
        """
    )
    assert passed_cases(clean_place.folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize("template", ["ccl", "native"])
def test_a_generated_package_passes_the_whole_suite(clean_place, template):
    """The transport template does so in the guide's test."""
    clean_place.run(f"accel-plugins new acme --template {template}; pip install ./acme")
    clean_place.run("accel-plugins test --backend acme --world-size 2 --json out")
    assert len(passed_cases(clean_place.folder / "out")) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("template", ["transport", "ccl"])
def test_a_package_for_a_device_runs_on_it_through_its_own_pytest_file(clean_place, template):
    clean_place.run(f"accel-plugins new acme --template {template} --device sim; pip install ./acme")
    output = clean_place.run('cd acme; pytest -q -k "int64 and all_reduce"', ACCEL_PLUGINS_SIM="2")
    assert " passed" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(
            ([name], "can't be a name")
            for name in ("Acme", "my-ccl", "1ccl", "", "a/b", "../up", "acme_", "é")
        ),
        (["acme", "--device", "cuda:0"], "can't be a device type"),
        *(([name], "already has a backend") for name in ("gloo", "mpi", "hccl", "undefined")),
        (["plugins"], "would replace the installed accel_plugins"),
        (["acme", "--template", "mpi"], "transport"),
        (["a" * 300], "could not write"),
    ],
)
def test_a_bad_or_taken_name_is_refused_and_nothing_is_written(new, tmp_path, arguments, words):
    result = new(*arguments)
    assert result.exit_code == 2
    assert words in result.output
    assert not list(tmp_path.iterdir())


def test_only_an_empty_folder_is_written_into(new):
    Path("full").mkdir()
    for path in (Path("full/README.md"), Path("file")):
        path.write_text("mine")
        result = new(path.parts[0])
        assert (result.exit_code, path.read_text()) == (2, "mine")
        assert "not an empty folder" in result.output
    assert list(Path("full").iterdir()) == [Path("full/README.md")]
    Path("empty").mkdir()
    assert new("empty").exit_code == 0


@pytest.mark.slow
def test_the_sdks_wheel_writes_the_same_package_as_the_checkout(clean_place):
    clean_place.run(
        f"""
        (cd {CHECKOUT} && python -m hatchling build -t wheel -d {clean_place.folder})
        python -m zipfile -e *.whl unpacked
        mkdir from_checkout from_wheel
        (cd from_checkout && accel-plugins new acme --template ccl)
        (cd from_wheel && PYTHONPATH=../unpacked accel-plugins new acme --template ccl)
        diff -r from_checkout from_wheel
        """
    )


def test_a_native_package_may_have_the_name_of_the_backend_that_it_describes(new):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    assert new("fake", "--template", "transport").exit_code == 2
    assert new("fake", "--template", "native").exit_code == 0
    assert [each.name for each in Path("fake/src/accel_fake").glob("[!_]*.py")] == ["backend.py"]
