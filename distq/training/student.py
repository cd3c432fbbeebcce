"""The checkpoint as it is trained. Gradients go back one part at a time, and are used at once."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import mlx.core as mx

from distq.methods import distillation
from distq.methods.distillation import Predictions, Tuning
from distq.methods.weights import Weights, in_groups
from distq.tracing.backward import pull_through
from distq.tracing.experts import Experts, Loaded, run_path
from distq.tracing.model import TracedModel
from distq.tracing.network import Network
from distq.tracing.spill import Budget, SpillMap
from distq.tracing.streams import Stream

Pulls = list[list[mx.array]]  # by batch, the gradients of its state


@dataclass(frozen=True)
class Student:
    """A run of the checkpoint's parts. Each waits on disk if memory is short.

    outer: the arrays outside the blocks. fixed: by block, the arrays that are not trained.
    experts_tuned: so many of a layer's take a step at a time.
    """

    network: Network
    outer: Weights
    fixed: SpillMap
    tunings: dict[int, SpillMap]
    budget: Budget
    experts_tuned: int

    @staticmethod
    def read(
        checkpoint: TracedModel, parts: range, trained: Set[str], budget: Budget, experts_tuned: int
    ) -> "Student":
        network, outer = checkpoint.network, checkpoint.read(None)
        student = Student(network, outer, SpillMap(budget), {}, budget, experts_tuned)
        for index in parts:
            stored = checkpoint.read(index) if index < network.depth else outer
            start = {name: array for name, array in stored.items() if name in trained}
            layers = network.precisions_in(stored).items()
            tops = {path: 2**one.bits - 1 for path, one in layers if f"{path}.scales" in start}
            student.keep(index, Tuning.begin(start, tops))
            if index < network.depth:
                student.fixed.put(index, {n: a for n, a in stored.items() if n not in start})
        return student

    def tuning(self, index: int) -> Tuning:
        return Tuning(**self.tunings[index][0])

    def keep(self, index: int, tuning: Tuning) -> None:
        self.tunings[index] = SpillMap(self.budget)  # a new one, or its file would grow each step
        self.tunings[index].put(0, dict(vars(tuning)))

    def as_stored(self, stream: Stream) -> Stream:
        """Take a stream through the parts, as the checkpoint would hold them now."""
        for index in sorted(self.tunings):
            stored = self.tuning(index).stored()
            if index == self.network.depth:
                return stream.with_outer(stream.outer | stored)
            stream = stream.advanced(self.network.load(self.fixed[index] | stored))
        return stream

    def forward(self, stream: Stream) -> list[Stream]:
        """The stream before each of the blocks, and after the last."""
        streams = [stream]
        for index in self.fixed:
            streams.append(streams[-1].advanced(self._loaded(index)[2]))
        return streams

    def learn_at_head(
        self, stream: Stream, wanted: dict[int, Predictions], step: int, pace: float
    ) -> Pulls:
        """Take a step on the final norms. wanted: by window, the source's predictions."""
        tuning = self.tuning(stream.index)
        norms = tuning.arrays(tuning.variables)
        stream = replace(stream, expanded_outer=stream.expanded_outer | norms)
        pulls, terms = [], []
        for batch in stream.batches:
            theirs = [mx.stack(list(one)) for one in zip(*(wanted[w] for w in batch), strict=True)]
            states = []
            for run in stream.position_runs(batch):
                some = [array[:, run].flatten(0, 1) for array in theirs]
                pull = distillation.at_logits(stream.logits(batch, run), some)
                pull = mx.unflatten(pull, 0, (len(batch), -1))
                back = pull_through(stream, {}, batch, [pull], of_weights=norms, positions=run)
                states.append(back.state)
                terms.append(back.weights)
            pulls.append([reduce(mx.add, parts) for parts in zip(*states, strict=True)])
        self.keep(stream.index, tuning.stepped(_summed(terms), step, pace))
        return pulls

    def learn(self, stream: Stream, leaving: Pulls, step: int, pace: float) -> Pulls:
        """Take a step on the block that the stream stands before."""
        tuning, fixed, loaded = self._loaded(stream.index)
        tuned, pulls, terms = self._due(tuning, loaded, step), [], []
        for batch, pull in zip(stream.batches, leaving, strict=True):
            back = pull_through(stream, loaded, batch, pull, of_weights=tuned)
            pulls.append(back.state)
            terms.append(_of_arrays(back.weights, tuning, fixed, loaded))
        del loaded, tuned, back
        self.keep(stream.index, tuning.stepped(_summed(terms), step, pace))
        return pulls

    def _loaded(self, index: int) -> tuple[Tuning, Weights, Loaded]:
        tuning, fixed = self.tuning(index), self.fixed[index]
        return tuning, fixed, self.network.load(fixed | tuning.arrays(tuning.variables))

    def _due(self, tuning: Tuning, loaded: Loaded, step: int) -> Weights:
        """The weights whose gradients this step takes. Groups of experts take turns."""
        due = {n: cast(mx.array, loaded[n]) for n in tuning.start if n.endswith(".weight")}
        for path in tuning.tops:
            if isinstance(weight := loaded[f"{path}.weight"], Experts):
                turns = in_groups(weight.shape[0], self.experts_tuned)
                runs = (run for run in weight.runs if run.start in turns[step % len(turns)])
                due |= {f"{run_path(path, run)}.weight": weight.expand(run) for run in runs}
            else:
                due[f"{path}.weight"] = weight
        return due


def _of_arrays(of_weights: Weights, tuning: Tuning, fixed: Weights, loaded: Loaded) -> Weights:
    """The gradients of the trained arrays, from those of the weights that they expand to."""
    found = {name: of_weights[name] for name in tuning.start if name.endswith(".weight")}
    for path in tuning.tops:
        codes, scales = fixed[f"{path}.weight"], tuning.start[f"{path}.scales"]
        pieces = {f"{path}.weight": slice(None)}
        if isinstance(stack := loaded[f"{path}.weight"], Experts):
            pieces = {f"{run_path(path, r)}.weight": slice(r.start, r.stop) for r in stack.runs}
        grids = [
            distillation.of_grid(of_weights[name], codes[own], scales.shape[-1])
            if name in of_weights
            else (mx.zeros(scales[own].shape),) * 2
            for name, own in pieces.items()
        ]
        for leaf, parts in zip(("scales", "biases"), zip(*grids, strict=True), strict=True):
            found[f"{path}.{leaf}"] = mx.concatenate(list(parts))
    mx.eval(found)
    return found


def _summed(terms: list[Weights]) -> Weights:
    """Every step has as many tokens, so for Adam the sum is as good as the mean."""
    return {name: reduce(mx.add, (term[name] for term in terms)) for name in terms[0]}
