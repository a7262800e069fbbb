import os
import signal

import pytest

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell has its background jobs ignore Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _dumps_in_a_temporary_folder(tmp_path_factory):
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(tmp_path_factory.mktemp("dumps") / "rank_")
