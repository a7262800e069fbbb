import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from accel_plugins import SetupError
from accel_plugins.cli import main
from accel_plugins.cost.model import OPERATIONS, CostModel
from cost_models import MB, made_up_model, save


@pytest.mark.parametrize(
    ("size", "group_size", "tensors", "milliseconds"),
    [
        (0, 2, 1, 1),
        (MB, 2, 1, 2),
        (3 * MB, 2, 1, 4),
        (32 * MB, 2, 1, 34),
        (MB, 3, 1, 3),
        (MB, 16, 1, 2 * 2 + 2 * 1.25),
        (MB, 2, 4, 8),
        (MB, 2, 2, 4),
        (MB, 1, 1, 2),
    ],
)
def test_between_and_beyond_the_measurements(size, group_size, tensors, milliseconds):
    seconds = made_up_model().collective_seconds("all_reduce", size, group_size, tensors)
    assert seconds * 1e3 == pytest.approx(milliseconds, rel=1e-4)


def test_buckets_are_as_small_as_full_bandwidth_allows():
    assert made_up_model().saturating_bytes("all_gather_into_tensor", 2) == 8 * MB


def test_a_saved_model_loads_as_it_was(tmp_path):
    assert CostModel.load(save(tmp_path / "model.json")) == made_up_model()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[:-20], "is damaged"),
        (lambda text: text.replace('"gloo"', "null"), "None is not the name of a backend"),
        (lambda text: "[]", "is not a cost model"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has the format 2, not 1"),
        (lambda text: text.replace("broadcast", "other"), "it has no 'broadcast'"),
        (lambda text: text.replace("0.002]", "NaN]"), "nan is not a positive number"),
        (lambda text: text.replace("0.002]", "-0.002]"), "-0.002 is not a positive number"),
        (lambda text: text.replace("[8000000,", "[5,"), "by rising size"),
        (lambda text: text.replace("[1,", "[0.5,"), "0.5 is not a whole number"),
        (lambda text: text.replace('"2":', '"1":'), "2 or more ranks"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, damage, cause):
    path = save(tmp_path / "model.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(SetupError, match=cause):
        CostModel.load(path)


@pytest.mark.parametrize(
    ("rates", "seconds"), [({"bfloat16": 4, "float16": 8}, 1), ({"bfloat16": 4}, 2), ({}, 8)]
)
def test_float16_products_have_their_own_rate_or_the_nearest(rates, seconds):
    model = replace(made_up_model(), flops_per_second={"float32": 1, **rates})
    assert model.compute_seconds(0, 8, "float16") == seconds


@pytest.mark.slow
def test_calibrate_measures_every_operation_and_tries_sizes_that_it_did_not_fit(tmp_path):
    path = tmp_path / "model.json"
    result = CliRunner().invoke(main, f"calibrate --backend gloo --max-bytes 1K --iterations 1 --json {path}")
    assert result.exit_code == 0, result.output
    model, content = CostModel.load(path), json.loads(path.read_text())
    assert (model.backend, model.device) == ("gloo", "cpu")
    assert set(model.flops_per_second) == {"float32", "bfloat16", "float16"}
    for op in OPERATIONS:
        assert [size for size, _ in model.collectives[op][2]] == [256, 512, 1024]
    assert {(trial["op"], trial["bytes"]) for trial in content["left_out"]} == {
        (op, size) for op in OPERATIONS for size in (384, 768)
    }
    assert f"{content['median_errors']['all']['model']:.0%}" in result.output


def test_calibrate_refuses_one_rank_and_keeps_an_earlier_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, "calibrate --backend gloo --world-size 1")
    assert (result.exit_code, "two or more" in result.output) == (2, True)
    save(tmp_path / "cost-model.json")
    result = CliRunner().invoke(main, "calibrate --backend gloo")
    assert (result.exit_code, "cost-model.json exists" in result.output) == (2, True)
