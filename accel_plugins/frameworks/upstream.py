"""Checks that a framework's unstable interface is still the one that its adapter was written for."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from accel_plugins.api.errors import SetupError

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Upstream:
    """A package, and the release of it that ``scripts/test-frameworks`` pins. Any that fits is accepted."""

    package: str
    tested: str

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Explain a name that the package no longer has, or doesn't have yet."""
        try:
            yield
        except ImportError as error:
            missing = error.name or ""
            is_absent = isinstance(error, ModuleNotFoundError) and missing == self.package
            if is_absent or missing.partition(".")[0] != self.package:
                raise
            raise self._changed(str(error)) from error

    def check_call(self, function: Callable[..., Any], *parameters: str) -> None:
        """Require that a function can be called with just these, by name."""
        try:
            inspect.signature(function).bind(**dict.fromkeys(parameters))
        except TypeError:
            found, wanted = ", ".join(_parameters(function)), ", ".join(parameters)
            raise self._changed(f"{function.__qualname__} takes ({found}), not ({wanted})") from None

    def implemented_by(self, subclass: Class) -> Class:
        """Require that a class's public methods are its base's, and that no abstract one is left."""
        base = subclass.__mro__[1]
        if missing := sorted(getattr(subclass, "__abstractmethods__", ())):
            raise self._changed(f"{base.__name__} also requires {', '.join(missing)}")
        for name in vars(subclass):
            if name.startswith("_") or not inspect.isroutine(ours := getattr(subclass, name)):
                continue
            if not hasattr(base, name):
                raise self._changed(f"{base.__name__} has no {name}")
            found, wanted = _parameters(getattr(base, name)), _parameters(ours)
            if found != wanted and "kwargs" not in found:
                raise self._changed(
                    f"{base.__name__}.{name} takes ({', '.join(found)}), not ({', '.join(wanted)})"
                )
        return subclass

    def _changed(self, how: str) -> SetupError:
        return SetupError(
            f"{self.package} {metadata.version(self.package)} has another interface than accel-plugins was "
            f"written for: {how}. Install {self.package}=={self.tested}."
        )


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
