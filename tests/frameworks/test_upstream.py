"""A release that has changed an interface. ``pytest`` stands in for the framework."""

from abc import ABC, abstractmethod

import pytest

from accel_plugins import SetupError
from accel_plugins.frameworks.upstream import Upstream

UPSTREAM = Upstream("pytest", "1.0")


def refused(words):
    return pytest.raises(
        SetupError, match=rf"pytest {pytest.__version__} has .*{words}.*Install pytest==1\.0"
    )


def test_a_name_that_is_gone_is_explained_and_a_missing_package_is_not():
    with refused("cannot import name 'gone'"), UPSTREAM.importing():
        from pytest import gone  # noqa: F401
    with refused("No module named 'pytest.gone'"), UPSTREAM.importing():
        __import__("pytest.gone")
    for upstream in (UPSTREAM, Upstream("absent_framework", "1.0")):
        with pytest.raises(ModuleNotFoundError), upstream.importing():
            __import__("absent_framework")


def test_a_function_may_gain_only_optional_parameters():
    UPSTREAM.check_call(lambda name, cls, new=None: None, "name", "cls")
    with refused(r"takes \(name, cls, new\), not \(name, cls\)"):
        UPSTREAM.check_call(lambda name, cls, new: None, "name", "cls")
    with refused(r"takes \(name\), not"):
        UPSTREAM.check_call(lambda name: None, "name", "cls")


def test_a_class_must_fit_its_base():
    class Base(ABC):
        @abstractmethod
        def send(self, tensor): ...

    def implement(**methods):
        return UPSTREAM.implemented_by(type("Ours", (Base,), methods))

    assert issubclass(implement(send=lambda self, tensor: None, _helper=lambda self: None), Base)
    with refused("Base also requires send"):
        implement()
    with refused(r"Base.send takes \(self, tensor\), not \(self\)"):
        implement(send=lambda self: None)
    with refused("Base has no recv"):
        implement(send=lambda self, tensor: None, recv=lambda self: None)
