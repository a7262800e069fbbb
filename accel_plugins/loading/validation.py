"""Checks of a plugin's declaration. Each error names the plugin, the member and the fix."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import os
import pkgutil
import re
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from accel_plugins.api.capabilities import (
    ALGORITHMS,
    DTYPES,
    FORMS,
    OPERATIONS,
    RARE_DTYPES,
    REDUCE_OPS,
    Capabilities,
    KnownFault,
    Support,
    each_support,
)
from accel_plugins.api.communicator import Communicator, implements, wants
from accel_plugins.api.errors import PluginError
from accel_plugins.api.plugin import API_VERSION, BasePlugin, NativePlugin, Plugin

NAME_PATTERN = "[a-z][a-z0-9_]*"
_METHODS = (*OPERATIONS, "__init__", "all_gather_bytes", "check", "abort", "close")
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_ALIGNMENTS = [1 << power for power in range(31)]
#: No size of these is known to all ranks.
_SIZELESS = ("transfer", "all_to_all_v", "barrier")
#: The declaration that each Communicator last passed with. Checking takes as long as making a group.
_last_passed: weakref.WeakKeyDictionary[type, Capabilities] = weakref.WeakKeyDictionary()


def instantiate(plugin_class: object) -> BasePlugin:
    """Check all that can be checked without running or importing the vendor's code, and make the plugin."""
    label = getattr(plugin_class, "name", None) or getattr(plugin_class, "__name__", repr(plugin_class))
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, Plugin | NativePlugin)):
        raise PluginError(str(label), "it is not a plugin class. Pass a subclass of Plugin or NativePlugin.")
    _raise_first(str(label), _member_problems(plugin_class))
    plugin = plugin_class()
    # A property may need the vendor's library, and so may a Communicator given by name: both wait for use.
    if not isinstance(plugin_class.capabilities, property):
        _raise_first(plugin.name, _capability_problems(plugin.capabilities))
        if isinstance(plugin, Plugin) and not isinstance(plugin.communicator, str):
            communicator_class(plugin)
    return plugin


def communicator_class(plugin: Plugin) -> type[Communicator]:
    """Import the plugin's Communicator, and check it against the declaration."""
    found = plugin.communicator
    if isinstance(found, str):
        try:
            found = pkgutil.resolve_name(found)
        except Exception as error:
            problem = f"`communicator` is {found!r}, which failed to load: {error!r}. Use 'module:Class'."
            raise PluginError(plugin.name, problem) from error
    if not (isinstance(found, type) and issubclass(found, Communicator)):
        raise PluginError(plugin.name, f"`communicator` is {found!r}. Set it to a subclass of Communicator.")
    capabilities = plugin.capabilities
    if _last_passed.get(found) == capabilities:
        return found
    _raise_first(plugin.name, _capability_problems(capabilities))
    _raise_first(plugin.name, _communicator_problems(found, capabilities))
    _raise_first(plugin.name, _factor_problems(found, capabilities))
    _last_passed[found] = capabilities
    return found


def check_sizes(plugin: str, op: str, support: Support, group_size: int) -> None:
    """Check what a function given as ``sizes`` says for a group of this size."""
    if callable(support.sizes):
        member = f"capabilities.ops[{op!r}].sizes({group_size})"
        _raise_first(plugin, _sizes_problems(member, support.sizes(group_size)))


def _raise_first(plugin: str, problems: Iterator[str]) -> None:
    for problem in problems:
        raise PluginError(plugin, problem)


def _member_problems(plugin: type[BasePlugin]) -> Iterator[str]:
    if not isinstance(plugin.api_version, int):
        yield f"`api_version` is {plugin.api_version!r}. Set it to {API_VERSION}."
    if plugin.api_version > API_VERSION:
        yield (
            f"`api_version` is {plugin.api_version}, but the installed accel-plugins implements the plugin "
            f"interface only up to version {API_VERSION}. Upgrade accel-plugins."
        )
    for member, example in (("name", "myccl"), ("device_type", "cpu")):
        value = getattr(plugin, member, None)
        if not (isinstance(value, str) and re.fullmatch(NAME_PATTERN, value)):
            yield f"`{member}` is {value!r}. Use lower-case letters, digits and '_', such as {example!r}."
    for member in ("requires", "environment"):
        if isinstance(value := getattr(plugin, member), str):
            yield f"`{member}` is a string. Write a list: [{value!r}]."
        if not (isinstance(value, Collection) and all(isinstance(name, str) for name in value)):
            yield f"`{member}` is {value!r}. Set it to a list of names."
    if isinstance(source := getattr(plugin, "compiled_sources", ()), str | os.PathLike):
        yield f"`compiled_sources` is one path. Write a list: [{source!r}]."
    if any("." in module for module in plugin.requires):
        yield "`requires` names a submodule, which can't be found without an import. Name its top package."
    if not isinstance(plugin.priority, int):
        yield f"`priority` is {plugin.priority!r}. Set it to an integer."
    if not isinstance(between := getattr(plugin, "between_islands", None), str | None):
        yield f"`between_islands` is {between!r}. Set it to a backend's name, such as 'relay'."
    if hasattr(plugin, "observed") and not isinstance(getattr(plugin, "wraps", None), str):
        yield "`wraps` is missing. Set it to the name of the finished backend."
    if issubclass(plugin, Plugin) and not hasattr(plugin, "communicator"):
        yield "`communicator` is missing. Set it to your subclass of Communicator."


def _capability_problems(capabilities: object) -> Iterator[str]:
    if not isinstance(capabilities, Capabilities):
        yield f"`capabilities` is {capabilities!r}. Set it to a Capabilities(...)."
        return
    if not isinstance(capabilities.ops, Mapping):
        yield "`capabilities.ops` is not a mapping. Write {'all_reduce': Support(...)}."
    yield from _unknown_names("capabilities.ops", capabilities.ops, OPERATIONS)
    yield from _unknown_names("capabilities.refuses", capabilities.refuses, FORMS)
    for member in ("device_stores", "device_computes"):
        dtypes = getattr(capabilities, member) or ()
        yield from _unknown_names(f"capabilities.{member}", dtypes, DTYPES + RARE_DTYPES)
    for op, declared in capabilities.ops.items():
        for support in _as_list(declared):
            yield from _support_problems(f"capabilities.ops[{op!r}]", support)
            if support.sizes is not None and op in _SIZELESS:
                yield f"`capabilities.ops[{op!r}]` has `sizes`, but the ranks share no size there. Drop it."
    yield from _local_reduction_problems(capabilities.local_reductions)
    if not isinstance(capabilities.algorithms, Mapping):
        yield "`capabilities.algorithms` is not a mapping. Write {'all_reduce': 'ring'}."
    yield from _unknown_names("capabilities.algorithms", capabilities.algorithms, ALGORITHMS)
    for op, name in capabilities.algorithms.items():
        if not callable(name):
            yield from _unknown_names(f"capabilities.algorithms[{op!r}]", [name], ALGORITHMS[op])
    if not all(isinstance(fault, KnownFault) for fault in capabilities.known_faults):
        yield "`capabilities.known_faults` holds something else than KnownFault(...) objects."
    if not (capabilities.max_tag is None or callable(capabilities.max_tag)):
        yield f"`capabilities.max_tag` is {capabilities.max_tag!r}. Set it to a function that returns it."
    if capabilities.blocking_only and capabilities.independent_p2p:
        yield "`capabilities` has both blocking_only and independent_p2p. Keep the one that is true."
    if capabilities.ordered_launches and capabilities.independent_p2p:
        yield "`capabilities` has both ordered_launches and independent_p2p. Keep the one that is true."


def _local_reduction_problems(declared: Support | Sequence[Support]) -> Iterator[str]:
    member = "capabilities.local_reductions"
    for support in _as_list(declared):
        yield from _support_problems(member, support)
        if "premul_sum" in support.reduce_ops:
            yield f"`{member}` has premul_sum, which is a sum by the time it gets there. Drop it."
        for field in dataclasses.fields(Support):
            if field.name not in ("dtypes", "reduce_ops") and getattr(support, field.name) != field.default:
                yield f"`{member}` has `{field.name}`, but takes only `dtypes` and `reduce_ops`. Drop it."


def _as_list(declared: object) -> Sequence[Any]:
    return declared if isinstance(declared, list | tuple) else [declared]


def _support_problems(member: str, support: object) -> Iterator[str]:
    if not isinstance(support, Support):
        yield f"`{member}` is {support!r}. Set it to a Support(...)."
        return
    yield from _unknown_names(f"{member}.dtypes", support.dtypes, DTYPES + RARE_DTYPES)
    yield from _unknown_names(f"{member}.reduce_ops", support.reduce_ops, REDUCE_OPS)
    if not isinstance(support.multiple_of, int) or support.multiple_of < 1:
        yield f"`{member}.multiple_of` is {support.multiple_of!r}. Set it to a positive number of bytes."
    if not support.dtypes:
        yield f"`{member}.dtypes` is empty. List the dtypes that it takes, or leave the operation out."
    if not (support.groups is None or callable(support.groups)):
        yield f"`{member}.groups` is {support.groups!r}. Set it to a function of (global_ranks, world_size)."
    if not (support.max_bytes is None or isinstance(support.max_bytes, int) or callable(support.max_bytes)):
        yield f"`{member}.max_bytes` is {support.max_bytes!r}. Set it to an integer, or a function."
    if isinstance(support.max_bytes, int) and support.max_bytes < max(support.multiple_of, 16):
        yield f"`{member}.max_bytes` is {support.max_bytes}. It must be at least 16, and `multiple_of`."
    if not (support.sizes is None or callable(support.sizes)):
        yield from _sizes_problems(f"{member}.sizes", support.sizes)
    if not (isinstance(support.aligned_to, int) and support.aligned_to in _ALIGNMENTS):
        yield f"`{member}.aligned_to` is {support.aligned_to!r}. Set it to a power of two, in bytes."
    if not isinstance(support.allocates, bool):
        yield f"`{member}.allocates` is {support.allocates!r}. Set it to True, and write `allocate`."


def _sizes_problems(member: str, sizes: object) -> Iterator[str]:
    match sizes:
        case (int(least), int() | None as most) if least >= 0:
            if most is not None and most < least:
                yield f"`{member}` is {sizes!r}, which holds no size. Put the smaller first."
        case _:
            yield f"`{member}` is {sizes!r}. Set it to bytes as (least, most), such as (4096, None)."


def _unknown_names(member: str, names: Collection[str], known: Collection[str]) -> Iterator[str]:
    if isinstance(names, str):
        yield f"`{member}` is a string. Write a list: [{names!r}]."
    if not isinstance(names, Collection):
        yield f"`{member}` is {names!r}. Set it to a list of names."
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower().rpartition(".")[2], known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
            yield f"`{member}` has the unknown name {name!r}. {fix}"


def _communicator_problems(communicator: type[Communicator], capabilities: Capabilities) -> Iterator[str]:
    owner = communicator.__name__
    written = [op for op in OPERATIONS if implements(communicator, op)]
    if not written:
        yield f"`{owner}` moves no data. Write its `transfer` method."
    for op in OPERATIONS:
        if capabilities.supports(op) and op not in written:
            yield f"`capabilities.ops` declares {op!r}, but `{owner}.{op}` is missing. Write it."
        if op in written and op not in capabilities.ops and op != "transfer":
            yield (
                f"`{owner}.{op}` would never be called. Add {op!r}: Support(...) to `capabilities.ops`, "
                f"or {op!r}: () to leave it unused."
            )
        if op not in written and "_" in op and hasattr(communicator, misspelt := op.replace("_", "")):
            yield f"`{owner}.{misspelt}` would never be called. Rename it to `{op}`."
    if capabilities.algorithms and "transfer" not in written:
        yield f"`capabilities.algorithms` needs `{owner}.transfer`, which is missing. Write it."
    if capabilities.abort and not implements(communicator, "abort"):
        yield f"`capabilities.abort` is set, but `{owner}.abort` is missing. Write it, or set abort=False."
    # Undeclared, these names are free for a vendor's own methods.
    hooks = _declared_hooks(capabilities)
    for method, member in hooks.items():
        if not implements(communicator, method):
            yield f"`{member}` is set, but `{owner}.{method}` is missing. Write it, or drop that."
    if capabilities.shares_memory and inspect.isfunction(
        inspect.getattr_static(communicator, "share_memory")
    ):
        yield f"`{owner}.share_memory` is called without a group. Make it a staticmethod."
    if capabilities.acquires and getattr(communicator, "_acquires_itself", False):
        yield f"`capabilities.acquires` is set, but `{owner}` calls `acquire` itself. Drop it."
    for method in (*_METHODS, *hooks):
        if inspect.iscoroutinefunction(getattr(communicator, method, None)):
            yield f"`{owner}.{method}` is `async`. Make it a plain method that returns None or a Handle."
        if implements(communicator, method):
            expected = list(inspect.signature(getattr(Communicator, method)).parameters)
            function = getattr(communicator, method)
            extras = {"call": None} if method in OPERATIONS and wants(function, "call") else {}
            try:
                inspect.signature(function).bind(*expected, **extras)
            except TypeError:
                yield f"`{owner}.{method}` has the wrong parameters. It must take ({', '.join(expected)})."


def _declared_hooks(capabilities: Capabilities) -> dict[str, str]:
    """Return each optional method that the declaration needs, with the member that asks for it."""
    hooks = dict.fromkeys(("acquire", "release") if capabilities.acquires else (), "capabilities.acquires")
    if each_support(capabilities.local_reductions):
        hooks["reduce_into"] = "capabilities.local_reductions"
    if capabilities.shares_memory:
        hooks["share_memory"] = "capabilities.shares_memory"
    for op in capabilities.ops:
        if any(support.allocates for support in capabilities.supports(op)):
            hooks["allocate"] = f"capabilities.ops[{op!r}].allocates"
    return hooks


def _factor_problems(communicator: type[Communicator], capabilities: Capabilities) -> Iterator[str]:
    for op in _REDUCING:
        if capabilities.find(op, reduce_op="premul_sum") and not wants(getattr(communicator, op), "factor"):
            yield (
                f"`capabilities.ops[{op!r}]` has premul_sum, but `{communicator.__name__}.{op}` can't be "
                "given its factor. Add the parameter `*, factor=1.0`, or drop premul_sum."
            )
