"""One run of torch's tests on one target, with the suite's verdicts."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.conformance.evidence import missing_evidence
from accel_plugins.conformance.outcome import FAILURES, Outcome
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.conformance.runner import INTERRUPTED, Progress, Request
from accel_plugins.conformance.verdicts import judge
from accel_plugins.launch import Reply, Target
from accel_plugins.launch.process import START_SECONDS, RankProcess
from accel_plugins.loading.registry import registry
from accel_plugins.support.selection import require_some

LEVEL = "torch"
_HOST = f"{__package__}.host"
_NO_EVIDENCE = "it passed, but gave the backend no tensor of the device in a group of several ranks"


class Host:
    """The process that holds one file's tests, on one backend."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._evidence = target, folder / "evidence"
        folder.mkdir()
        variables = {"WORLD_SIZE": str(target.world_size), "ACCEL_PLUGINS_DEVICE": target.device_type}
        self._process = RankProcess(0, {**target.environment, **variables, "TMPDIR": str(folder)}, folder)
        self._loaded: list[Path | None] = []

    def load(self, path: Path | None) -> Reply:
        self._process.kill()
        self._process.start(["torch._dynamo"])
        reply = self._call("load", self._target, self._evidence, path, timeout=START_SECONDS)
        self._loaded = [path] * (not reply.troubled)
        return reply

    def run(self, path: Path | None, name: str, timeout: float) -> Outcome:
        if self._loaded != [path] and (reply := self.load(path)).troubled:
            return judge([reply])
        self._evidence.unlink(missing_ok=True)
        reply = self._call("run", name, timeout=timeout)
        outcome = judge([reply]) if reply.troubled else reply.value
        if outcome.verdict == "error" and not reply.troubled:
            outcome = _failure(outcome.detail, reply.output)
        if outcome.verdict in FAILURES:
            self._loaded = []  # some classes keep their ranks, and remember a failure
        if outcome.verdict == "pass" and not self._evidence.exists():
            return Outcome("skipped", _NO_EVIDENCE, _NO_EVIDENCE)
        return outcome

    def close(self) -> None:
        self._process.close()

    def _call(self, function: str, *arguments: Any, timeout: float) -> Reply:
        self._process.send((f"{_HOST}:{function}", arguments))
        answered = wait(self._process.waitables, timeout)
        return self._process.receive() if answered else self._process.give_up(timeout)


def _failure(report: str, output: str) -> Outcome:
    """torch's exception holds the ranks' tracebacks, but for one that died outside the test."""
    if died := re.search(r"Expected exit code \d+ but got (-?\d+)", report):
        if int(died[1]) < 0:
            return Outcome(
                "crash", message := f"rank 0 was killed by signal {-int(died[1])}", message, output
            )
        report = output
    tracebacks = re.split(r"\nProcess \d+ exited", report)
    # A rank that fails makes its peers' calls fail too.
    first = next((each for each in tracebacks if "DistBackendError" not in each), tracebacks[0])
    raised = re.findall(r"^[\w.]*(?:Error|Exception|Exit|Failure)\w*\b.*", first, re.MULTILINE)
    message = raised[-1] if raised else first.strip().rpartition("\n")[2]
    cause = re.sub(r"\b(0x[0-9a-f]+|\d+(\.\d+)?)\b", "N", message)[:200]
    return Outcome("wrong" if message.startswith("AssertionError") else "error", message, cause, first)


def run_tests(target: Target, paths: Sequence[Path], request: Request, progress: Progress | None) -> Run:
    """Run the selected tests. Without ``progress``, only list them."""
    run = Run(backend=target.backend, device=target.device_type, world_size=target.world_size)
    run.torch, started = importlib.metadata.version("torch"), time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

        @functools.cache
        def host(backend: str) -> Host:
            made = Host(replace(target, backend=backend), folder / backend)
            return cleanup.enter_context(contextlib.closing(made))

        try:
            tests = dict(_collect(host(target.backend), paths, run))
            selected = require_some(request.expression, tests) if tests or not run.cases else []
            for case_id in selected:
                run.cases.append(result := CaseResult(id=case_id, op="", verdict="skipped"))
                if progress:
                    run.cases[-1] = result = _run_one(host, target, case_id, *tests[case_id], request.timeout)
                    progress(result, len(selected))
                if request.exit_first and result.verdict in FAILURES:
                    break
            else:
                if request.baseline:
                    run.problems += request.baseline.losses(run, run.cases, request.expression, [LEVEL])
        except KeyboardInterrupt:
            run.cases, run.setup_error = [each for each in run.cases if each.op], INTERRUPTED
    run.problems += missing_evidence(run)
    run.seconds = round(time.perf_counter() - started, 2)
    return run


def _collect(host: Host, paths: Sequence[Path], run: Run) -> Iterator[tuple[str, tuple[Path | None, str]]]:
    """Yield each test's id, file and name. A file that can't be loaded is a result of its own."""
    files = [
        each for path in paths for each in (sorted(path.rglob("test_*.py")) if path.is_dir() else [path])
    ]
    if paths and not files:
        raise SetupError(f"there is no test_*.py in {', '.join(map(str, paths))}.")
    stems = [each.stem for each in files]
    for path in files or [None]:  # type: ignore[list-item]
        op = "distributed_test" if path is None else path.stem
        op = f"{path.resolve().parent.name}{os.sep}{op}" if stems.count(op) > 1 else op
        reply = host.load(path)
        if reply.status == "died" and reply.value == 0:  # upstream's way to skip a file
            outcome = Outcome(
                "skipped", reply.output.strip().rpartition("\n")[2], "the file exits when it is imported"
            )
        elif reply.troubled:
            outcome = judge([reply])
        elif not reply.value:
            outcome = Outcome("skipped", *["the file has no test for this device"] * 2)
        else:
            yield from ((f"{op}[{name.replace('.', '-')}]", (path, name)) for name in reply.value)
            continue
        run.cases.append(CaseResult(id=f"{op}[import]", op=op, level=LEVEL, **vars(outcome)))


def _run_one(
    host: Any, target: Target, case_id: str, path: Path | None, name: str, timeout: float
) -> CaseResult:
    started = time.perf_counter()
    outcome = host(target.backend).run(path, name, timeout)
    other = next(
        (each.name for each in registry.plugins() if isinstance(each, Plugin) and each.any_device), None
    )
    if outcome.verdict in FAILURES and other not in (None, target.backend):
        second = host(other).run(path, name, timeout)
        if (second.verdict, second.cause) == (outcome.verdict, outcome.cause):
            outcome = replace(outcome, verdict="device", cause=f"{other} fails alike: {outcome.cause}")
        else:
            outcome = replace(
                outcome, message=f"{outcome.message} (on {other}: {second.verdict} {second.message})"
            )
    words = ["accel-plugins", "torch-tests", *([str(path)] if path else []), "--backend", target.backend]
    words += ["--device", target.device_type, "--world-size", str(target.world_size)]
    words += ["--share-devices"] * target.share_devices
    words += [word for module in target.imports for word in ("--import", module)]
    return CaseResult(
        id=case_id,
        op=case_id.partition("[")[0],
        level=LEVEL,
        seconds=round(time.perf_counter() - started, 3),
        rerun=shlex.join([*words, "-k", case_id]) if outcome.verdict in (*FAILURES, "device") else "",
        substantial=outcome.verdict != "skipped",
        **vars(outcome),
    )
