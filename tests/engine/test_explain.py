import json
import pickle

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import accel_plugins
from accel_plugins.cli import main as command
from ranks import UNCHECKED, run_ranks
from toy_backends import toy


def explain(*arguments):
    return CliRunner().invoke(command, ["explain", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("all_reduce --backend shm", ["Route: native\n", "call the Communicator's all_reduce(tensor, sum)"]),
        ("all_reduce --backend shm --dtype bool", ["native + as MAX on uint8", "tensor as uint8, max"]),
        (
            "all_reduce --backend shm --dtype int32 --op avg",
            ["native: ", "neither all_reduce with AVG on int32"],
        ),
        ("all_gather --backend relay --size 8 --world-size 4096", ["Bruck", "It sends 12 message(s)"]),
        ("all_reduce --backend relay --size 1G --world-size 8", ["more, which --json", "1.75 GiB in all"]),
        (
            "all_reduce --backend shm --islands 4,4 --size 32M",
            ["rank 0 of 8", "across islands", "8 MiB to other islands"],
        ),
        ("scatter --backend shm --islands 2,3", ["12 KiB to other islands"]),
    ],
)
def test_it_names_the_algorithm_the_reasons_and_the_steps(arguments, words):
    result = explain(*arguments.split())
    assert result.exit_code == 0 and all(each in result.output for each in words), result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("all_reduce --backend gloo", "not built with the SDK"),
        ("all_reduce --backend shm --op band", "needs an integer or bool dtype"),
        ("broadcast --backend shm --root 2", "the ranks 0 to 1"),
        ("broadcast --backend shm --rank 2", "no rank 2 in a world of 2"),
        ("barrier --backend shm --islands 2,2 --world-size 3", "Leave one out"),
        ("barrier --backend shm --islands 16384,1", "at most 16384"),
        ("barrier --backend relay --islands 2,2", "spans hosts itself"),
        ("all_to_all --backend shm --size 1G --world-size 4096", "Give a smaller --size"),
    ],
)
def test_it_refuses_what_would_be_refused(arguments, words):
    result = explain(*arguments.split())
    assert result.exit_code == 2 and words in result.output, result.output


def test_a_real_call_takes_the_explained_route_and_the_recorder_keeps_it(tmp_path):
    def main(rank, size):
        from accel_plugins.engine.supervision.dump import dump

        for count in (4, 100_000):
            file = tmp_path / f"{rank}.json"
            explain(
                "all_reduce",
                "--backend=toy",
                "--size",
                4 * count,
                "--world-size",
                size,
                "--rank",
                rank,
                "--json",
                file,
            )
            report, batches = json.loads(file.read_text()), accel_plugins.get_communicator().batches
            batches.clear()
            dist.all_reduce(torch.ones(count))
            sent = [nbytes for sends, _ in batches for nbytes in sends]
            assert (len(sent), sum(sent)) == (report["messages_sent"], report["bytes_sent"])
            recorded = pickle.loads(dump().read_bytes())["entries"][-1]["route"]
            assert recorded.startswith(
                f"{report['algorithm']} in {len(report['steps'])} step(s). The plugin has"
            )

    run_ranks(main, 4, "toy", plugins=[toy()], env=UNCHECKED)
