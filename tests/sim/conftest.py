import pytest

from accel_plugins import SetupError
from accel_sim import runtime


@pytest.fixture(scope="session", autouse=True)
def compiled_device():
    """Compile once, outside any rank's timeout. Without a compiler the other tests still run."""
    try:
        runtime.check_installable()
    except SetupError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip(str(error))
