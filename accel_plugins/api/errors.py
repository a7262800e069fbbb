"""Errors about the set-up. A failed operation raises torch's own ``DistBackendError`` instead."""


class SetupError(RuntimeError):
    """The request or the environment is wrong. Commands print the message and exit with status 2."""


class PluginError(SetupError):
    """A plugin is declared wrongly, fails to load, or clashes with another."""

    def __init__(self, plugin: str, problem: str) -> None:
        super().__init__(plugin, problem)
        self.plugin = plugin
        self.problem = problem

    def __str__(self) -> str:
        return f"plugin {self.plugin!r}: {self.problem}"
