import pytest
import torch

from accel_plugins import Capabilities, Communicator, Plugin, PluginError, Support
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.loading import validation


class Mover(Communicator):
    def transfer(self, sends, recvs):
        raise AssertionError("validation calls no vendor code")


class Reducer(Mover):
    def all_reduce(self, tensor, op):
        raise AssertionError("validation calls no vendor code")


class Clumsy(Communicator):
    def transfer(self, messages):
        raise AssertionError("validation calls no vendor code")


def declaring(**fields):
    return {"capabilities": Capabilities(**fields)}


def reducing(**fields):
    return {**declaring(ops={"all_reduce": Support(**fields)}), "communicator": Reducer}


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"device_type": "Foo:0"}, "`device_type` is 'Foo:0'. Use lower-case"),
        ({"api_version": 99}, "`api_version` is 99.* Upgrade accel-plugins"),
        ({"requires": "vendor"}, r"`requires` is a string. Write a list: \['vendor'\]"),
        ({"communicator": object}, "`communicator` is .* subclass of Communicator"),
        ({"communicator": "no_such_module:Class"}, "`communicator` .* failed to load"),
        ({"communicator": Communicator}, "Write its `transfer`"),
        ({"communicator": Clumsy}, r"`Clumsy.transfer` .* must take \(self, sends, recvs\)"),
        ({"communicator": Reducer}, "`Reducer.all_reduce` would never be called. Add"),
        ({"capabilities": {}}, r"`capabilities` is \{\}. Set it to a Capabilities"),
        (declaring(ops={"allreduce": Support()}), "Did you mean 'all_reduce'"),
        (declaring(ops={"barrier": Support()}), "`Mover.barrier` is missing"),
        (declaring(ops={"transfer": True}), "Set it to a Support"),
        (declaring(ops={"transfer": Support(dtypes=["torch.float32"])}), "Did you mean 'float32'"),
        (declaring(ops={"transfer": Support(multiple_of=512, max_bytes=100)}), "max_bytes` is 100"),
        ({"between_islands": Plugin}, "`between_islands` is .* a backend's name"),
        ({"compiled_sources": "calls.cpp"}, "`compiled_sources` is one path"),
        ({"requires": None}, "`requires` is None. Set it to a list"),
        ({"communicator": type("Typo", (Mover,), {"allreduce": print})}, "Rename it to `all_reduce`"),
        (declaring(ops={"transfer": Support(dtypes=None)}), "dtypes` is None"),
        (declaring(ops={"transfer": Support(dtypes=[])}), "dtypes` is empty"),
        (declaring(ops={"transfer": Support(max_bytes=1e6)}), "Set it to an integer"),
        (declaring(ops={"transfer": Support(groups=[2, 4])}), "Set it to a function"),
        (declaring(abort=True), "`Mover.abort` is missing"),
        (reducing(sizes=4096), r"sizes` is 4096. Set it to bytes as \(least, most\)"),
        (reducing(sizes=(None, 8)), r"sizes` is \(None, 8\). Set it to bytes"),
        (reducing(sizes=(8, 4)), "holds no size"),
        (declaring(ops={"transfer": Support(sizes=(0, 8))}), "the ranks share no size"),
        (reducing(aligned_to=48), "aligned_to` is 48. Set it to a power of two"),
        (reducing(allocates=print), "Set it to True, and write `allocate`"),
        (reducing(allocates=True), "allocates` is set, but `Reducer.allocate` is missing"),
        ({**reducing(reduce_ops=["premul_sum"]), "api_version": 2}, r"Add the parameter `\*, factor=1.0`"),
        (declaring(acquires=True), "`Mover.acquire` is missing"),
        (
            {
                **declaring(acquires=True),
                "communicator": type("Odd", (Mover,), {"acquire": id, "release": id}),
            },
            r"`Odd.acquire` .* must take \(self, tensor\)",
        ),
        (declaring(local_reductions=Support()), "`Mover.reduce_into` is missing"),
        (declaring(local_reductions=["float16"]), "local_reductions` is 'float16'. Set it to a Support"),
        (declaring(local_reductions=Support(multiple_of=8)), "takes only `dtypes` and `reduce_ops`"),
        (declaring(local_reductions=Support(reduce_ops=["premul_sum"])), "has premul_sum"),
        (declaring(algorithms="ring"), "algorithms` is not a mapping"),
        (declaring(algorithms={"barrier": "tree"}), "unknown name 'barrier'"),
        (declaring(algorithms={"gather": "ring"}), "unknown name 'ring'. Choose from: tree, direct"),
        (
            {
                **declaring(ops={"all_reduce": Support()}, algorithms={"gather": "tree"}),
                "communicator": type("Mute", (Reducer,), {"transfer": None}),
            },
            "algorithms` needs `Mute.transfer`",
        ),
        (declaring(ordered_launches=True, independent_p2p=True), "Keep the one that is true"),
    ],
)
def test_an_error_names_the_plugin_the_member_and_the_fix(members, words):
    plugin = type("Acme", (Plugin,), {"name": "acme", "device_type": "cpu", "communicator": Mover, **members})
    with pytest.raises(PluginError, match=f"^plugin 'acme': .*{words}") as raised:
        validation.communicator_class(validation.instantiate(plugin))
    assert raised.value.plugin == "acme"


def test_a_function_of_the_groups_size_is_checked_once_there_is_a_group():
    def declaration(**fields):
        plugin = type("Acme", (Plugin,), {"name": "acme", "device_type": "cpu", **reducing(**fields)})
        return Declaration(plugin(), 0, (0, 1, 2), 3, torch.device("cpu"))

    with pytest.raises(PluginError, match=r"sizes\(3\)` is 3. Set it to bytes as"):
        declaration(sizes=lambda ranks: ranks)
    with pytest.raises(ValueError, match=r"max_bytes is 1024.0 for 3 rank.* must be an integer"):
        declaration(max_bytes=lambda ranks: 3072 / ranks).fit("all_reduce", torch.float32, "sum")
