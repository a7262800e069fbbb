"""Shows ``doctor``'s report in a terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from accel_plugins.api.plugin import Probe
from accel_plugins.detection.probing import explain
from accel_plugins.doctor.diagnosis import Report
from accel_plugins.loading.registry import BLOCK_VARIABLE, REPLACE_VARIABLE


def show(report: Report) -> None:
    # Plugins wrote much of this text, so none of it is read as markup.
    console = Console(markup=False, highlight=False, emoji=False)

    def say(text: str, style: str = "") -> None:
        console.print(text, style=style, soft_wrap=True)

    torch, choice = report["torch"], report["choice"]
    say(f"torch {torch['version']}, Python {report['python']}, {report['bridge']} bridge", "bold")
    if torch["note"]:
        say(torch["note"], "yellow")
    for loss in torch["lacks"]:
        say(f"Warning: {loss}", "yellow")
    if torch["import_error"]:
        fix = "Repair or uninstall that package. This report was made with TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        say(f"Error: {torch['import_error']}. {fix}", "red")
    console.print(_plugin_table(report))
    say("Default backends: " + ", ".join(map(":".join, report["default_backends"].items())))
    for plugin in report["plugins"]:
        if path := plugin["path"]:
            kind = "compiled" if path["compiled"] else "Python"
            say(f"{plugin['name']} on {plugin['device_type']} takes the {kind} path: {path['reason']}.")

    if report["slow_calls"]:
        say(f"\nOff the fast path of {choice['backend']}", "bold")
        for each in report["slow_calls"]:
            say(f"  {each['calls']}: {each['way']}. {each['reason']}")
    if report["gaps"]:
        say(f"\nWhat {choice['device_type']} lacks, with no backend", "bold yellow")
        for gap in report["gaps"]:
            say(f"  {gap['summary']}. ({gap['evidence']})")
    if reasons := _reasons(report):
        say("\nPassed over", "bold")
        for line in reasons:
            say(f"  {line}")
    if report["broken"]:
        say("\nBroken plugins and name clashes", "bold red")
        for broken in report["broken"]:
            say(f"  {broken['name']}: {broken['problem']}")
    say("")
    for name, is_installed in report["blocked"].items():
        say(
            f"{BLOCK_VARIABLE} blocks {name}"
            + ("." if is_installed else ", but no such plugin is installed.")
        )
    replaced = report["replaced"]
    if replaced["error"]:
        say(f"Error: {replaced['error']}", "bold red")
    for old, new in replaced["backends"].items():
        say(f"{REPLACE_VARIABLE} serves {old} with {new}.")
    for warning in (*replaced["unusable"], *choice["warnings"]):
        say(f"Warning: {warning}", "yellow")
    if choice["error"]:
        say(f"No choice: {choice['error']}", "bold red")
    else:
        server = replaced["backends"].get(choice["backend"])
        served = f", served by {server}" if server else ""
        say(f"Choice: {choice['backend']} on {choice['device_type']}{served}", "bold green")


def _plugin_table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("Backend", "Device", "Found"):
        table.add_column(heading, no_wrap=True)
    for heading in ("Versions", "Flags"):
        table.add_column(heading, overflow="fold")
    for plugin in report["plugins"]:
        count = plugin["devices"]
        found = Text(f"{count} device{'s' * (count > 1)}", "green") if count > 0 else plugin["problem"]
        versions = "\n".join(f"{name} {version}" for name, version in plugin["versions"].items())
        flags = ", ".join(
            name.removeprefix("supports_") for name, is_set in plugin["flags"].items() if is_set
        )
        table.add_row(plugin["name"], plugin["device_type"], found, versions, flags)
    return table


def _reasons(report: Report) -> list[str]:
    """Return a line for each plugin that was not chosen. A probe's own no says more than a lower rank."""
    outranked = {(no["name"], no["device_type"]): no["reason"] for no in report["choice"]["passed_over"]}
    lines = []
    for plugin in report["plugins"]:
        if plugin["devices"] > 0:
            reason = outranked.get((plugin["name"], plugin["device_type"]))
        else:
            reason = explain(Probe(0, plugin["problem"], plugin["reason"], plugin["remedy"]))
        if reason:
            lines.append(f"{plugin['name']} on {plugin['device_type']}: {reason}")
    return lines
