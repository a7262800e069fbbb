"""``accel-plugins doctor``."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from accel_plugins.cli import options, outputs


@click.command()
@options.backend
@options.device
@options.imports
@options.timeout(30, "How long each plugin's probe may take.")
@options.json_file
def doctor(
    backend: str | None, device: str | None, imports: tuple[str, ...], timeout: float, json_file: Path | None
) -> None:
    """Show what is installed, what is present, what would be chosen, and why.

    Exits with 1 if a plugin is broken or its probe failed, and with 2 if nothing can be chosen or
    ACCEL_PLUGINS_REPLACE is wrong.
    """
    from accel_plugins.doctor.diagnosis import diagnose
    from accel_plugins.doctor.display import show

    report = diagnose(backend, device, imports, timeout)
    saved = outputs.save_text(json_file, lambda: json.dumps(report, indent=2) + "\n")
    show(report)
    if report["choice"]["error"] or report["torch"]["import_error"] or report["replaced"]["error"]:
        sys.exit(2)
    if report["broken"] or any(plugin["problem"] == "probe failed" for plugin in report["plugins"]):
        sys.exit(1)
    if not saved:
        sys.exit(2)
