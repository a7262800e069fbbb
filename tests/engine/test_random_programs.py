"""Seeded programs of blocking and asynchronous calls and callbacks, on several groups and threads."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ranks import COMPILED, IN_PYTHON
from sim_ranks import run_on

SIZE, STEPS = 3, 25


class Program:
    """Every rank draws the same calls and its own delays. All calls are alike but for their values.

    So a call that meets the wrong one gives no mismatch, only a wrong value.
    """

    def __init__(self, seed, rank, device, groups, may_race):
        self.rank, self.device, self.groups, self.may_race = rank, device, groups, may_race
        self.draw, self.delays = random.Random(seed), random.Random(f"{seed} {rank}")
        self.wrong, self.checked = [], 0

    def dawdle(self):
        time.sleep(self.delays.choice([0, 0, 0, 0.0005, 0.004]))

    def start(self, kind, value, group, async_op):
        """Return the call's Work, and the function that checks its result."""
        tensor = torch.full([8], float(value + self.rank), device=self.device)
        self.dawdle()
        if kind == "all_reduce":
            work, expected = dist.all_reduce(tensor, group=group, async_op=async_op), SIZE * value + 3
        elif kind == "broadcast":
            work, expected = dist.broadcast(tensor, 1, group, async_op), value + 1
        else:
            sent, expected = tensor.clone(), value + (self.rank - 1) % SIZE
            ring = [(dist.isend, sent, (self.rank + 1) % SIZE), (dist.irecv, tensor, (self.rank - 1) % SIZE)]
            (work,) = dist.batch_isend_irecv([dist.P2POp(*each, group) for each in ring])
            async_op or work.wait()

        def check():
            self.checked += 1
            if (got := tensor.cpu().unique().tolist()) != [expected]:
                self.wrong.append((kind, value, got))

        return work, check

    def callback(self, check, value, group):
        def run(future):
            future.value()
            self.dawdle(), check()
            if group is not None:
                work, check_inner = self.start("all_reduce", value, group, async_op=True)
                (work.get_future() if value % 200 else work).wait()
                check_inner()

        return run

    def run(self):
        own, for_callbacks = self.groups
        pending = []
        for step in range(STEPS):
            kind, how = self.draw.choice(["all_reduce"] * 2 + ["broadcast", "ring"]), self.draw.random()
            work, check = self.start(kind, 1000 * step, own, async_op=how > 0.25)
            if how <= 0.25:
                check()
            elif how <= 0.5:
                pending.append((work, check))
            else:
                targets = [None, *[for_callbacks] * (kind != "ring"), *[own] * self.may_race]
                callback = self.callback(
                    check, 1000 * step + self.draw.choice([100, 200]), self.draw.choice(targets)
                )
                self.dawdle()
                pending.append((work.get_future().then(callback), lambda: None))
            while pending and (step == STEPS - 1 or self.draw.random() < 0.2):
                waitable, check = pending.pop(self.draw.randrange(len(pending)))
                waitable.wait(), check()


@pytest.mark.parametrize(
    ("backend", "env"),
    [("shm", COMPILED), ("shm", IN_PYTHON), ("relay", {}), ("simccl", {})],
    ids=["shm-compiled", "shm-python", "relay", "simccl"],
)
@pytest.mark.parametrize("may_race", [False, True])
def test_every_program_ends_in_right_values_or_a_clear_error(backend, env, may_race):
    """With ``may_race``, callbacks and the program use one group, in an order that timing decides."""
    # Like NCCL's, two communicators of simccl need one order of launches, which two threads don't have.
    threads = 1 if backend == "simccl" else 2

    def main(rank, device):
        def run(program):
            if device != "cpu":
                torch.sim.set_device(device)
            try:
                program.run()
            except RuntimeError as error:
                return str(error)

        errors, checked = [], 0
        for seed in range(3):
            groups = [
                [dist.new_group(timeout=timedelta(seconds=40)) for _ in range(2)] for _ in range(threads)
            ]
            programs = [Program(f"{seed} {n}", rank, device, groups[n], may_race) for n in range(threads)]
            with ThreadPoolExecutor(threads) as pool:
                errors += filter(None, pool.map(run, programs))
            assert not [each for program in programs for each in program.wrong]
            checked += sum(program.checked for program in programs)
        return errors, checked

    for errors, checked in run_on(backend, main, SIZE, env=env):
        assert checked >= (1 if errors else 3 * threads * STEPS)
        assert not errors or (may_race and backend != "simccl")
        assert all("order depends on timing" in error for error in errors), "\n".join(errors)
