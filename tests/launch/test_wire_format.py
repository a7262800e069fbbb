"""What the commands of a launched job tell each other through the store."""

import json
import math
import pickle
import zlib

import pytest

from accel_plugins.launch import wire_format
from accel_plugins.launch.reply import Reply


def test_a_reply_comes_back_as_it_was():
    inner = Reply(1, "raised", {(1, "a"): [math.inf, None, {2}], "b": frozenset([True])}, summary="é\0")
    reply = Reply(0, "returned", [inner, ("tuple",)])
    assert wire_format.loads(wire_format.dumps(reply)) == reply


@pytest.mark.parametrize(
    "name",
    [
        "os:mkdir",
        "accel_plugins.loading.compiler:os.mkdir",
        "accel_plugins.loading.compiler:Path",
        "accel_plugins.__main__:x",
    ],
)
def test_nothing_but_the_sdks_records_is_made(name, tmp_path):
    with pytest.raises(ValueError, match="none of the SDK's records"):
        wire_format.loads(zlib.compress(json.dumps([name, str(tmp_path / "made")]).encode()))
    assert not list(tmp_path.iterdir())


def test_a_pickle_is_refused():
    with pytest.raises(ValueError):
        wire_format.loads(zlib.compress(pickle.dumps(Reply(0, "returned"))))
