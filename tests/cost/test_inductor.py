"""The estimator in Inductor's pass, on real ranks. Inductor is slow to import, so one job gathers facts."""

import json
import os
import runpy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as collectives

import accel_plugins.cost
from accel_plugins import SetupError
from cost_models import MB, save
from ranks import run_ranks

MODELS = Path(__file__).resolve().parents[2] / "benchmarks" / "overlap_scheduling.py"
functional = torch.ops._c10d_functional
has_pass = torch.__version__ >= "2.10"
needs_pass = pytest.mark.skipif(not has_pass, reason="this torch has no overlap scheduler with a hook")
needs_2_13 = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch lacks the setting or the formula"
)


def refusal(*arguments, **options):
    with pytest.raises(SetupError) as caught:
        accel_plugins.cost.install(*arguments, **options)
    return str(caught.value)


def through_aot_eager(function, inputs, on_graph, dynamic=False):
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, _):
        on_graph(graph)
        graph.recompile()
        return graph

    torch._dynamo.reset()
    torch._dynamo.config.capture_scalar_outputs = True
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    with torch.no_grad():
        result = torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(*inputs)
        torch.testing.assert_close(result, function(*inputs))


def estimates(estimator, function, inputs, dynamic=False, override_size=None):
    found = []

    def price(graph):
        nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
        found.extend((str(node.target).split(".")[-2:][0], estimator(node, override_size)) for node in nodes)

    through_aot_eager(function, inputs, price, dynamic)
    return found


def scheduled(function, inputs, dynamic=False, **options):
    from torch._inductor.fx_passes.overlap_scheduling import schedule_overlap_bucketing

    order = []

    def schedule(graph):
        schedule_overlap_bucketing(graph, **options)
        names = (str(node.target).split(".")[-2:][0] for node in graph.graph.nodes)
        order.extend(name for name in names if name.startswith(("mm", "all_", "wait")))

    through_aot_eager(function, inputs, schedule, dynamic)
    return order


def each_collective(x):
    results = [
        functional.all_reduce(x, "sum", "0"),
        functional.all_gather_into_tensor(x, 2, "0"),
        functional.reduce_scatter_tensor(x, "sum", 2, "0"),
        functional.all_to_all_single(x, [x.shape[0] // 2] * 2, [x.shape[0] // 2] * 2, "0"),
        functional.broadcast(x, 0, "0"),
        *functional.all_reduce_coalesced([x, x + 1], "sum", "0"),
    ]
    return [functional.wait_tensor(result) for result in results]


def products_then_reduction(x, weight, gradient):
    for _ in range(4):
        x = x @ weight
    return x @ collectives.wait_tensor(functional.all_reduce(gradient, "sum", "0"))


def flex_attention_ms(estimator):
    graph = torch.fx.Graph()
    query = graph.placeholder("query")
    attention = graph.call_function(torch.ops.higher_order.flex_attention, (query, query, query))
    query.meta["val"] = attention.meta["val"] = torch.empty(1, 1, 1000, 10)
    return estimator(attention)


def free_collectives(node, size):
    return 0.0 if "all_reduce" in str(node.target) else None


def with_the_users_settings(model, folder):
    """Run the pass as Inductor does, from its config, and return what it took the operators to cost."""
    from torch._inductor import config
    from torch._inductor.fx_passes import fsdp, overlap_scheduling

    def costs():
        def schedule(graph):
            with mock.patch.object(overlap_scheduling.OverlapScheduler, "run", autospec=True) as run:
                overlap_scheduling.schedule_overlap_bucketing_from_inductor_configs(graph)
            found.update((str(n.target), ms) for n, ms in run.call_args.args[0].node_estimations.items())

        found = {}
        through_aot_eager(products_then_reduction, [torch.eye(100) for _ in range(3)], schedule)
        return found["_c10d_functional.all_reduce.default"], found["aten.mm.default"]

    def settings(**values):
        return config.patch({f"aten_distributed_optimizations.{key}": value for key, value in values.items()})

    facts = {}
    with settings(custom_runtime_estimation=free_collectives):
        for _ in range(2):
            with pytest.warns(UserWarning, match="same figures on every rank"):
                accel_plugins.cost.install(model)
        facts["estimator"] = costs()

    product = {"Input Dims": [[100, 100]] * 2, "Input Strides": [[100, 1]] * 2, "Input type": ["float"] * 2}
    events = [
        {"cat": "cpu_op", "name": "aten::mm", "args": {"External id": 1, **product}},
        {"cat": "kernel", "name": "gemm", "dur": 7000, "args": {"External id": 1}},
    ]
    folder.mkdir()
    (folder / "profile.json").write_text(json.dumps({"traceEvents": events}))
    with settings(profile_guided_estimations_profile_path=str(folder / "profile.json")):
        facts["profile"] = costs()

    facts["buckets"] = []
    for scale, floor, ceiling in ((1, 0, 500), (2, 0, 500), (1, 50, 500), (1, 0, 3)):
        values = {
            "saturation_calibration_multiplier": scale,
            "min_bucket_cap_mb": floor,
            "max_bucket_cap_mb": ceiling,
        }
        with settings(**{f"pre_bucketing_fsdp_collectives_{key}": value for key, value in values.items()}):
            facts["buckets"].append(fsdp.compute_pre_bucket_cap_mb(2))

    with config.patch(reorder_for_compute_comm_overlap=True), warnings.catch_warnings(record=True) as caught:
        accel_plugins.cost.install(model)
    facts["warnings"] = [str(warning.message) for warning in caught]
    return facts


def gather_facts(rank, folder):
    facts = {
        "other backend": refusal(save(folder / f"a{rank}", backend="shm")),
        "other device": refusal(save(folder / f"b{rank}", device="hpu")),
        "differs": refusal(save(folder / f"c{rank}", milliseconds=1 + rank)),
        "missing on one": refusal(folder / ("c0", "absent")[rank]),
    }
    estimator = accel_plugins.cost.install(save(folder / f"d{rank}"), dynamic_size=500)
    megabyte = [torch.ones(MB // 4)]
    facts["static"] = dict(estimates(estimator, each_collective, megabyte))
    facts["latency"] = dict(estimates(estimator, each_collective, megabyte, override_size=0))
    facts["symbolic"] = dict(estimates(estimator, each_collective, megabyte, dynamic=True))

    torch.manual_seed(rank)
    experts = runpy.run_path(MODELS)["MixtureOfExperts"](100)
    facts["experts"] = estimates(estimator, experts, [torch.randn(30 + 200 * rank, 100)], dynamic=True)
    for kind in ("analytical", "benchmark"):
        tokens = [torch.randn(30 + 200 * rank, 100)]
        facts[kind] = scheduled(experts, tokens, True, collective_estimator=kind, collective_bucketing=True)

    def matrices(rows):
        return [torch.eye(rows, 100), torch.eye(100), torch.eye(100)]

    facts["prefetched"] = scheduled(products_then_reduction, matrices(100))
    facts["own hook"] = scheduled(
        products_then_reduction, matrices(100), custom_runtime_estimation=lambda node, size: 0.0
    )
    if torch.__version__ >= "2.13":
        from torch._inductor.fx_passes import overlap_scheduling

        def price(graph):
            facts["aligned"] = list(overlap_scheduling.gather_node_runtime_estimations(graph).values())

        facts["flex"] = flex_attention_ms(estimator)
        facts["user's"] = with_the_users_settings(folder / f"d{rank}", folder / f"profile{rank}")
        accel_plugins.cost.install(folder / f"d{rank}", align_ranks=True)
        through_aot_eager(products_then_reduction, matrices(100 + 100 * rank), price)
    return facts


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    if not has_pass:
        pytest.skip("this torch has no overlap scheduler with a hook")
    folder = tmp_path_factory.mktemp("models")
    first, second = run_ranks(lambda rank, _: gather_facts(rank, folder), 2, "gloo", timeout=280)
    assert first == second, "the ranks must agree on everything, though their batches differ"
    return first


def test_an_unsuitable_model_is_refused_on_every_rank(facts):
    assert "measured for shm on cpu, but the job uses cpu:gloo" in facts["other backend"]
    assert "measured for gloo on hpu" in facts["other device"]
    assert "rank 1 has another cost model" in facts["differs"]
    assert "on rank 1" in facts["missing on one"]


@pytest.mark.parametrize("sizes", ["static", "symbolic"])
def test_each_collective_is_priced_by_its_size(facts, sizes):
    expected = {
        "all_reduce": 2,
        "all_gather_into_tensor": 3,
        "reduce_scatter_tensor": 2,
        "all_to_all_single": 2,
        "broadcast": 2,
        "all_reduce_coalesced": 6,
        "wait_tensor": 0,
    }
    assert {name: facts[sizes][name] for name in expected} == pytest.approx(expected)
    assert facts["latency"]["all_gather_into_tensor"] == pytest.approx(1, rel=1e-4)


def test_data_dependent_splits_are_priced_as_an_even_exchange_of_the_stated_size(facts):
    counts, dispatch, combine = (ms for name, ms in facts["experts"] if name == "all_to_all_single")
    assert counts == pytest.approx(1, rel=1e-3)
    assert dispatch == combine == pytest.approx(1 + 500 * 100 * 4 / MB)
    assert max(ms for name, ms in facts["experts"] if name == "mm") == pytest.approx(
        2 * 500 * 100 * 100 / 1e6
    )


def test_the_pass_runs_on_an_aot_eager_graph_with_either_collective_estimator(facts):
    assert facts["analytical"] == facts["benchmark"]
    assert facts["analytical"].count("all_to_all_single") == 3


def test_the_costs_decide_the_order(facts):
    assert facts["prefetched"][:2] == ["all_reduce", "mm"]
    assert facts["own hook"][:4] == ["mm"] * 4


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch can't exchange estimates")
def test_ranks_with_different_static_shapes_can_align(facts):
    assert facts["aligned"][0] == pytest.approx(2)


@needs_2_13
def test_flex_attention_is_priced_by_its_flops(facts):
    assert facts["flex"] == pytest.approx(2 * 2 * 1000 * 1000 * 10 / 1e6)


@needs_2_13
def test_the_users_estimator_or_profile_is_asked_first_and_the_model_prices_the_rest(facts):
    assert facts["user's"]["estimator"] == pytest.approx((0, 2))
    assert facts["user's"]["profile"] == pytest.approx((1.04, 7))


@needs_2_13
def test_the_users_multiplier_floor_and_ceiling_shape_the_buckets(facts):
    measured = 8 * MB / 2**20
    assert facts["user's"]["buckets"] == pytest.approx([measured, 2 * measured, 50, 3])


@needs_2_13
def test_the_older_reordering_pass_is_said_to_ignore_the_model(facts):
    (warning,) = facts["user's"]["warnings"]
    assert "reorder_for_compute_comm_overlap" in warning


@pytest.mark.skipif(has_pass, reason="this torch has the pass")
def test_an_older_torch_is_refused(tmp_path):
    assert "has no overlap scheduler" in refusal(save(tmp_path / "model.json"))


def compile_with_inductor(rank, folder):
    from torch._dynamo.utils import counters
    from torch._inductor import config

    config.cpp.vec_isa_ok = False  # Vectorised kernels take several times as long to compile.
    models = runpy.run_path(MODELS)
    torch.manual_seed(rank)
    model = models["MixtureOfExperts"](16)
    batches = [torch.randn(rows + 3 * rank, 16) for rows in (20, 35)]
    cache = []
    for milliseconds in (1, 1, 2):
        accel_plugins.cost.install(save(folder / f"model{rank}", milliseconds=milliseconds))
        torch._dynamo.reset()
        counters.clear()
        forward = models["compiled"](model, batches[0])
        for tokens in batches:
            torch.testing.assert_close(*(models["step"](model, each, tokens) for each in (forward, model)))
        cache.append((counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]))
    with torch.profiler.profile() as profile:
        forward(batches[1])
    return cache, sum(
        event.name.startswith("c10d::") and "gather" in event.name for event in profile.events()
    )


@needs_pass
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_mixture_of_experts_compiles_matches_eager_and_is_cached(tmp_path):
    def job(rank, _):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / f"cache{rank}")
        return compile_with_inductor(rank, tmp_path)

    for cache, all_gathers in run_ranks(job, 2, "gloo", timeout=880, group_timeout=600):
        assert cache == [(0, 2), (2, 0), (0, 2)], "a graph is reused only under the same costs"
        assert all_gathers < 3, "the three all-gathers are bucketed"
