"""Every collective, from ``transfer`` alone."""

from __future__ import annotations

from collections.abc import Sequence

from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.execution.route import Reduce, Span
from accel_plugins.engine.planning.algorithms import choice, movement
from accel_plugins.engine.planning.algorithms.choice import SMALL_BYTES
from accel_plugins.engine.planning.algorithms.links import SCRATCH_BYTES, Links, Shares, fitting
from accel_plugins.engine.planning.algorithms.reductions import Reductions, partial_dtype
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration

__all__ = ["SCRATCH_BYTES", "SMALL_BYTES", "Derived"]

_NAMED = "The plugin names this algorithm."


class Derived:
    """Adds a collective's steps to a draft. The methods take what Communicator's take, with spans.

    :param algorithm: The one to use for the method that is called, in place of what suits the sizes.
    """

    def __init__(
        self, draft: Draft, declaration: Declaration, on_fallback: bool, algorithm: str | None = None
    ) -> None:
        self._draft, self._declaration, self._on_fallback = draft, declaration, on_fallback
        self.rank, self.size, self._algorithm = declaration.rank, declaration.size, algorithm

    def barrier(self) -> None:
        self._note("dissemination", "")
        movement.barrier(self._links())

    def broadcast(self, tensor: Span, root: int) -> None:
        algorithms = {
            "tree": movement.broadcast_by_tree,
            "halving": movement.broadcast_by_halving,
            "direct": movement.broadcast_directly,
        }
        algorithms[self._choose("broadcast", tensor)](self._links(), tensor, root)

    def all_gather(self, output: Span, input: Span) -> None:
        links, shares, algorithm = (
            self._links(),
            Shares(output, self.size),
            self._choose("all_gather", output),
        )
        if algorithm == "direct":
            links.exchange_with_all(lambda peer: input, shares.__getitem__)
            links.copy(shares[self.rank], input)
        elif algorithm == "bruck" and output.nbytes <= SMALL_BYTES:
            movement.all_gather_rotated(links, output, input)
        else:
            links.copy(shares[self.rank], input)
            {"bruck": movement.fill_by_bruck, "ring": movement.fill_by_ring}[algorithm](links, shares)

    def gather(self, output: Span | None, input: Span, root: int) -> None:
        reach = self._reach("gather", input)
        movement.gather(self._links(), output, input, input.length * self.size, root, reach)

    def scatter(self, output: Span, input: Span | None, root: int) -> None:
        movement.scatter(self._links(), output, input, root, self._reach("scatter", output))

    def all_to_all(self, output: Span, input: Span) -> None:
        if self._choose("all_to_all", input) == "bruck":
            movement.all_to_all_by_bruck(self._links(), output, input)
        else:
            self.all_to_all_list(output.equal_parts(self.size), input.equal_parts(self.size))

    def all_to_all_v(
        self, output: Span, input: Span, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> None:
        self.all_to_all_list(output.parts(output_counts), input.parts(input_counts))

    def all_to_all_list(self, outputs: Sequence[Span], inputs: Sequence[Span]) -> None:
        self._note("direct", "No rank knows the sizes that the others exchange.")
        links = self._links()
        links.exchange_with_all(inputs.__getitem__, outputs.__getitem__)
        links.copy(outputs[self.rank], inputs[self.rank])

    def all_reduce(self, tensor: Span, op: str) -> None:
        if reductions := self._reductions("all_reduce", tensor, op):
            reductions.all_reduce(tensor)
        else:
            self._draft.steps.append(Reduce(tensor, self._all_gathered(tensor), op))

    def reduce(self, tensor: Span, op: str, root: int) -> None:
        if reductions := self._reductions("reduce", tensor, op):
            reductions.reduce(tensor, root)
            return
        gathered = self._draft.like(tensor, tensor.length * self.size) if self.rank == root else None
        self._unnamed().gather(gathered, tensor, root)
        if gathered is not None:
            self._draft.steps.append(Reduce(tensor, gathered.equal_parts(self.size), op))

    def reduce_scatter(self, output: Span, input: Span, op: str) -> None:
        if reductions := self._reductions("reduce_scatter", input, op):
            reductions.reduce_scatter(output, input)
        else:
            mine = [Shares(whole, self.size)[self.rank] for whole in self._all_gathered(input)]
            self._draft.steps.append(Reduce(output, mine, op))

    def _all_gathered(self, tensor: Span) -> Sequence[Span]:
        self._unnamed().all_gather(gathered := self._draft.like(tensor, tensor.length * self.size), tensor)
        return gathered.equal_parts(self.size)

    def _reductions(self, collective: str, whole: Span, op: str) -> Reductions | None:
        """Choose a reduction's algorithm. Return ``None`` if all values are to be gathered."""
        dtype, named = whole.buffer.dtype, self._algorithm
        wide = partial_dtype(dtype, op, self._declaration.limits)
        if named in choice.SEND_PARTIAL_RESULTS and wide is None:
            what = f"{op.upper()} on {dtype_name(dtype)}"
            self._draft.passed_over[named] = f"It sends partial results, which would make {what} inexact."
            named = None
        suited = choice.for_reduction(collective, self.size, whole.length, dtype, wide)
        algorithm = self._note(*((named, _NAMED) if named else suited))
        return None if algorithm == "gathered" else Reductions(self._links(), algorithm, op, dtype, wide)

    def _reach(self, collective: str, share: Span) -> int:
        """Choose the most ranks whose shares one rank relays."""
        if self._choose(collective, share, self.size) == "direct":
            return 1
        return fitting(share.buffer.dtype, share.length)

    def _choose(self, collective: str, span: Span, copies: int = 1) -> str:
        if self._algorithm:
            return self._note(self._algorithm, _NAMED)
        return self._note(
            *choice.for_movement(collective, self.size, span.length * copies, span.buffer.dtype)
        )

    def _note(self, algorithm: str, reason: str) -> str:
        self._draft.choose(algorithm, f"{choice.DESCRIPTIONS[algorithm]} {reason}".strip())
        return algorithm

    def _unnamed(self) -> Derived:
        return Derived(self._draft, self._declaration, self._on_fallback)

    def _links(self) -> Links:
        """Each collective has its own, since the draft may have given earlier scratch away."""
        return Links(self._draft, self.rank, self.size, self._declaration.device, self._on_fallback)
