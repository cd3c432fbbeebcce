"""The quantized model as distillation sees it. Gradients go back one block at a time."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods import descent
from distq.methods.weights import Unpacked, Weights, cast_floats
from distq.plan.planning import PartPlan
from distq.stages.rounding import pack, unpack
from distq.tracing.backward import pull_through
from distq.tracing.network import Network
from distq.tracing.streams import Stream

Pulls = dict[int, list[mx.array]]  # by window, the gradients of its state


@dataclass(frozen=True)
class Student:
    """parts: by index, the packed blocks, and at the network's depth the norms that follow them.

    It may hold only a run of them. variables: the changes made so far. names: each part's own.
    """

    network: Network
    plan: PartPlan
    parts: dict[int, Weights]
    names: dict[int, list[str]]
    variables: Weights

    @staticmethod
    def begin(network: Network, plan: PartPlan, parts: dict[int, Weights]) -> "Student":
        student = Student(network, plan, parts, {}, {})
        for index in parts:
            variables = descent.grid_variables(student._unpacked(index))
            student.names[index] = list(variables)
            student.variables.update(variables)
        return student

    def packed(self, index: int) -> Weights:
        return self.parts[index] | pack(self._stored(index), self.plan)

    def run(self, stream: Stream) -> Stream:
        """Through its parts as they would be stored."""
        for index in self.parts:
            if index < self.network.depth:
                stream = stream.advanced(self._precise(index) | self._stored(index).expand())
            else:
                norms = self._stored(index).plain.items()
                stream = stream.with_outer(
                    stream.outer | {n: cast_floats(a, self.plan.dtype) for n, a in norms}
                )
        return stream

    def forward(self, start: Stream) -> tuple[list[Stream], Stream]:
        """The stream before each of its parts, and after its blocks."""
        before, stream = [], start
        for index in self.parts:
            moved = descent.moved(self._unpacked(index), self._own(index))
            if index < self.network.depth:
                before.append(stream)
                stream = stream.advanced(self._precise(index) | moved.expand())
            else:  # sharing the start's tables means that they are expanded only once
                before.append(replace(stream, expanded_outer=start.expanded_outer | moved.plain))
        return before, stream

    def backward(
        self, before: list[Stream], teacher: Stream, pulls: Pulls, cluster: Cluster
    ) -> Weights:
        """The gradients of the mean KL over all ranks' tokens. Moves `pulls` to its start."""
        means: Weights = {}
        while before:
            means |= descent.average(self._pull_back(before.pop(), teacher, pulls), cluster)
        return means

    def _pull_back(
        self, stream: Stream, teacher: Stream, pulls: Pulls
    ) -> list[tuple[Weights, int]]:
        """Each window's gradients for one part, and its tokens. Moves `pulls` one part back."""
        start, variables = self._unpacked(stream.index), self._own(stream.index)

        def expand(variables: Weights) -> Weights:
            return descent.moved(start, variables).expand()

        weights = expand(variables)
        tuned = {name: weight for name, weight in weights.items() if weight.dtype == mx.float32}
        loaded, terms = self._precise(stream.index) | weights, []
        for window, ids in stream.tokens.items():
            pull = partial(pull_through, stream, loaded, window, of_weights=tuned)
            if window in pulls:
                backs = [pull(pulls[window])]
            else:
                backs = []
                for run in stream.position_runs(window):
                    miss = stream.probabilities(window, run) - teacher.probabilities(window, run)
                    backs.append(pull([mx.array(miss)[None]], positions=run))
            states = zip(*(back.state for back in backs), strict=True)
            pulls[window] = [reduce(mx.add, parts) for parts in states]
            summed = {n: reduce(mx.add, (b.weights[n] for b in backs)) for n in backs[0].weights}
            terms.append((descent.pull_back(expand, variables, summed), ids.size))
        return terms

    def _own(self, index: int) -> Weights:
        return {name: self.variables[name] for name in self.names[index]}

    def _precise(self, index: int) -> Weights:
        return self.plan.split_precise(self.parts[index])[1]

    def _unpacked(self, index: int) -> Unpacked:
        return unpack(self.plan.split_precise(self.parts[index])[0], self.network)

    def _stored(self, index: int) -> Unpacked:
        return descent.moved(self._unpacked(index), self._own(index)).through(self.plan.dtype)
