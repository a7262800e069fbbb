"""``torch.distributed._transport``, which torch has from 2.15. It has run on 2.16."""

import asyncio
import os
import signal

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from ranks import run_ranks
from resources import resources
from sim_ranks import run_on_sim
from toy_backends import store

pytest.importorskip("torch.distributed._transport")


def new(device=None, **options):
    from torch.distributed._transport import new_transport

    return new_transport("accel_plugins", device, **options)


def swap(rank, memory):
    own = memory.to_remote_buffer()
    store().set(f"buffer{rank}", own.serialize())
    return type(own).deserialize(store().get(f"buffer{1 - rank}"))


def meet(name, rank):
    store().set(f"{name}{rank}", "")
    store().wait([f"{name}{1 - rank}"])


@pytest.mark.parametrize("device_type", ["cpu", "sim"])
def test_two_processes_with_no_group_write_and_read(device_type):
    def main(rank, size):
        with new(device_type) as transport:
            transport.connect_rank(1 - rank, store=store(), rank=rank, tag="test")
            exposed = transport.empty(10, dtype=torch.int32).fill_(rank)[2:]
            remote = swap(rank, transport.register_memory(exposed))
            local = torch.arange(4, dtype=torch.int32).to(device_type) + 10 * rank
            memory = transport.register_memory(local)
            assert transport.write(memory.to_view(4), remote[8:]) == 0
            meet("written", rank)
            assert (
                exposed.tolist() == [rank] * 2 + [11 - 10 * rank, 12 - 10 * rank, 13 - 10 * rank] + [rank] * 3
            )
            assert transport.read(memory.to_mutable_view()[:8], remote.slice(4, 8), async_op=True).wait()
            asyncio.run(transport.read_async(memory.to_mutable_view()[-4:], remote[-4:]))
            assert local.tolist() == [1 - rank, 1 + 10 * rank, 2 + 10 * rank, 1 - rank]
            meet("read", rank)
        assert not dist.is_initialized()

    (run_on_sim if device_type == "sim" else run_ranks)(main, 2)


def test_a_dead_peer_is_an_error_and_a_groups_pool_serves_too():
    def main(rank, size):
        transport = new(plugin="shm")
        transport.connect_rank(1 - rank, store=store(), rank=rank, tag="test")
        remote = swap(rank, memory := transport.register_memory(accel_plugins.empty(4)))
        transport.write(memory.to_view(), remote)
        meet("written", rank)
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError):
            dist.barrier()
        with pytest.raises(ConnectionError, match="has died"):
            transport.write(memory.to_view(), remote)

    run_ranks(main, 2, "shm", may_die=[1])


def test_bad_calls_are_refused_and_nothing_is_left():
    def main(rank, size):
        def refusal(kind, text):
            return pytest.raises(kind, match=text)

        before, one, other = resources(), new(), new()
        source, target = (
            one.register_memory(torch.ones(4)),
            other.register_memory(kept := other.empty(4).zero_()),
        )
        remote, view = target.to_remote_buffer(), source.to_view()
        with refusal(ValueError, "accel_plugins.empty"):
            source.to_remote_buffer()
        with refusal(ValueError, "contiguous"):
            one.register_memory(torch.ones(4)[::2])
        with refusal(ValueError, "not connected"):
            one.write(view, remote)
        with refusal(ValueError, "not what bind"):
            one.connect(b"nonsense")
        with refusal(ValueError, "not a remote buffer"):
            type(remote).deserialize(other.bind())
        one.connect(other.bind())
        with refusal(ValueError, "only 8"):
            one.write(view, remote[8:])
        with refusal(ValueError, "outside"):
            view.slice(8, 9)
        with refusal(TypeError, "to_mutable_view"):
            one.read(view, remote)
        with refusal(ValueError, "not registered"):
            one.write(target.to_view(), remote)
        one.write(view[:4], remote)
        other.unregister_memory(target)
        fresh = other.register_memory(kept).to_remote_buffer()
        with refusal(ValueError, "unregistered"):
            one.write(view, remote)
        other.close()
        with refusal(ConnectionError, "has closed"):
            one.write(view, fresh)
        assert kept.tolist() == [1, 0, 0, 0]
        one.close()
        with refusal(RuntimeError, "closed"):
            one.bind()
        with pytest.raises(RuntimeError) as failure:
            new(plugin="relay")
        assert "share_memory" in str(failure.value.__cause__)
        del kept
        assert not [each for each in resources() - before if "/dev/shm" in str(each)]

    run_ranks(main, 1)
