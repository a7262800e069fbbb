"""Pins what users may rely on. A line leaves public_api.txt only with an upgrade step in the changelog."""

import ast
import dataclasses
import inspect
from pathlib import Path

import click

import accel_plugins
import accel_plugins.cost
from accel_plugins.cli import main

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"#{position} " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        is_required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        yield f"{name}({place}{parameter.name}{'' if is_required else '=...'})"


def describe(name, value):
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        yield from parameters(name, value)
    else:
        yield name
    for owner in getattr(value, "__mro__", ()):
        if owner.__module__.startswith("accel_plugins"):
            annotated = () if dataclasses.is_dataclass(owner) else inspect.get_annotations(owner)
            for member in {*vars(owner), *annotated}:
                attribute = getattr(owner, member, None)
                if member.startswith("_") or member in getattr(owner, "__dataclass_fields__", ()):
                    continue
                yield from describe(f"{name}.{member}", attribute if inspect.isfunction(attribute) else None)


def adapter(module, name):
    """Read from the source, since its framework need not be installed."""
    path = Path(accel_plugins.__file__).parent / "frameworks" / module.replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    (found,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    yield (name := f"accel_plugins.frameworks.{module}.{name}")
    if isinstance(found, ast.FunctionDef):
        yield from arguments(name, found)
        return
    for member in found.body:
        if isinstance(member, ast.AnnAssign):
            yield f"{name}.{member.target.id}"
        elif hasattr(member, "args") and (member.name == "__init__" or member.name[0] != "_"):
            yield f"{name}.{member.name}"
            yield from arguments(f"{name}.{member.name}", member)


def arguments(name, function):
    yield from (f"{name}(#{place} {each.arg})" for place, each in enumerate(function.args.args))
    yield from (f"{name}({each.arg})" for each in function.args.kwonlyargs)


def public_api():
    yield from adapter("torchft", "ProcessGroup")
    yield from adapter("ray", "register")
    yield from adapter("verl", "CheckpointEngine")
    yield from adapter("vllm.weight_transfer", "TrainerInfo")
    for name in ("send_weights", "receive_weights", "load_weights"):
        yield from adapter("weights", name)
    yield from adapter("vllm", "PlatformMixin")
    yield from adapter("vllm.communicator", "DeviceCommunicator")
    for module in (accel_plugins, accel_plugins.cost):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in main.list_commands(None):
        for parameter in main.get_command(None, name).params:
            yield from (f"accel-plugins {name} {flag}" for flag in parameter.opts)
            if isinstance(parameter.type, click.Choice):
                yield from (
                    f"accel-plugins {name} {parameter.opts[-1]} {each}" for each in parameter.type.choices
                )


def test_the_public_api_is_the_pinned_one():
    current, pinned = set(public_api()), set(PINNED.read_text().splitlines())
    assert not pinned - current, "these would break users' programs"
    assert not current - pinned, f"if these are meant to be public, add them: python {__file__}"


def test_the_reference_covers_every_export():
    reference = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert not [name for name in accel_plugins.__all__ if f"`{name}" not in reference]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(public_api()))))
