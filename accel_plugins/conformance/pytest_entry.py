"""The suite as pytest tests. It is no pytest plugin, so a project that doesn't call it never meets it."""

from __future__ import annotations

import atexit
import contextlib
import warnings
from collections.abc import Callable, Sequence

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.case import levels_named
from accel_plugins.conformance.evidence import missing_evidence
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.conformance.runner import review_known_faults
from accel_plugins.conformance.session import DEFAULT_TIMEOUT, Session
from accel_plugins.launch import Ranks, resolve_target
from accel_plugins.support import selection


def conformance_tests(
    backend: str,
    *,
    device: str | None = None,
    world_size: int | None = None,
    imports: Sequence[str] = (),
    level: str = "collectives",
    select: str = "",
    cases: Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    share_devices: bool = False,
) -> Callable[..., None]:
    """Return a pytest test with one parameter for each case. Assign it to a name that starts with ``test``.

    The arguments are the options of ``accel-plugins test``; ``select`` is its ``-k``. A case that is
    ``unsupported`` is skipped, and one that is ``known`` or the ``device``'s is an expected failure.

    :raises SetupError: If pytest is missing, the backend can't be used here, or no case is selected.
    """
    # Imported here because `from accel_plugins import *` loads this module, and pytest is optional.
    try:
        import pytest
    except ImportError as error:
        raise SetupError("conformance_tests needs pytest. Install it with `pip install pytest`.") from error

    if isinstance(imports, str) or isinstance(cases, str):
        raise TypeError("`imports` and `cases` are lists of module names, not one string.")
    plan = SuitePlan(levels=levels_named(level), modules=tuple(cases))
    target = resolve_target(backend, device, world_size, imports, share_devices=share_devices)
    with contextlib.ExitStack() as cleanup:
        ranks = cleanup.enter_context(Ranks(target))
        session = Session(ranks, plan, timeout)
        selected = selection.require_some(select, session.cases)
        ranks.kill()  # other tests may need the devices first
        atexit.register(cleanup.pop_all().close)
    results: list[CaseResult] = []

    def finish() -> None:
        ranks.kill()
        for note in review_known_faults(results, session)[1]:
            warnings.warn(note, stacklevel=1)
        run = Run(backend=backend, device=target.device_type, world_size=target.world_size, cases=[*results])
        results.clear()
        # To pytest a refusal is a skip, and a run of nothing but skips a success.
        for problem in missing_evidence(run):
            pytest.fail(problem, pytrace=False)

    @pytest.mark.parametrize("case", selected)
    def test_conformance(case: str, request: pytest.FixtureRequest) -> None:
        if not results and request.node.parent is not None:
            request.node.parent.addfinalizer(finish)
        results.append(result := session.run(case))
        request.node.user_properties.append(("verdict", result.verdict))
        if result.verdict in FAILURES:
            lines = (f"{result.verdict}: {result.message}", result.detail, f"Rerun: {result.rerun}")
            pytest.fail("\n".join(filter(None, lines)), pytrace=False)
        elif result.verdict in ("known", "device"):
            pytest.xfail(result.cause)
        elif result.verdict != "pass":
            pytest.skip(f"{result.verdict}: {result.summary}")
        elif result.message:
            request.node.user_properties.append(("advice", result.message))

    return test_conformance
