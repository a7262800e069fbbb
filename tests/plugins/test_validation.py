import pytest

from accel_plugins import Capabilities, Communicator, Plugin, PluginError, Support, validation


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
        ({"requires": None}, "`requires` is None. Set it to a list"),
        ({"communicator": type("Typo", (Mover,), {"allreduce": print})}, "Rename it to `all_reduce`"),
        (declaring(ops={"transfer": Support(dtypes=None)}), "dtypes` is None"),
        (declaring(ops={"transfer": Support(dtypes=[])}), "dtypes` is empty"),
        (declaring(ops={"transfer": Support(max_bytes=1e6)}), "Set it to an integer"),
        (declaring(ops={"transfer": Support(groups=[2, 4])}), "Set it to a function"),
        (declaring(abort=True), "`Mover.abort` is missing"),
    ],
)
def test_an_error_names_the_plugin_the_member_and_the_fix(members, words):
    plugin = type("Acme", (Plugin,), {"name": "acme", "device_type": "cpu", "communicator": Mover, **members})
    with pytest.raises(PluginError, match=f"^plugin 'acme': .*{words}") as raised:
        validation.communicator_class(validation.instantiate(plugin))
    assert raised.value.plugin == "acme"
