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


@dataclass(frozen=True)
class Student:
    """parts: the packed blocks, then the norms that follow them.

    variables: the changes made so far. names: by part, which of them are its own.
    """

    network: Network
    plan: PartPlan
    parts: list[Weights]
    names: list[list[str]]
    variables: Weights

    @staticmethod
    def begin(network: Network, plan: PartPlan, blocks: list[Weights], outer: Weights) -> "Student":
        norms = {name: array for name, array in outer.items() if array.ndim == 1}
        student = Student(network, plan, [*blocks, norms], [], {})
        for index in range(len(student.parts)):
            variables = descent.grid_variables(student._unpacked(index))
            student.names.append(list(variables))
            student.variables.update(variables)
        return student

    def packed(self, index: int) -> Weights:
        return self.parts[index] | pack(self._stored(index), self.plan)

    def run(self, start: Stream) -> Stream:
        """A stream at the head, through the model as it would be stored."""
        depth = self.network.depth
        norms = self._stored(depth).plain
        stream = start.with_outer(
            start.outer | {n: cast_floats(a, self.plan.dtype) for n, a in norms.items()}
        )
        for index in range(depth):
            stream = stream.advanced(self._precise(index) | self._stored(index).expand())
        return stream

    def gradients(self, start: Stream, teacher: Stream, batch: range, cluster: Cluster) -> Weights:
        """Of the mean KL over all ranks' tokens in a batch."""
        streams = [start.only(batch)]
        for index in range(self.network.depth):
            weights = descent.moved(self._unpacked(index), self._own(index)).expand()
            streams.append(streams[-1].advanced(self._precise(index) | weights))
        depth = len(streams) - 1
        norms = descent.moved(self._unpacked(depth), self._own(depth)).plain
        # Sharing the start's tables means that they are expanded only once.
        streams[-1] = replace(streams[-1], expanded_outer=start.expanded_outer | norms)
        pulls: dict[int, list[mx.array]] = {}
        means: Weights = {}
        while streams:
            terms = self._pull_back(streams.pop(), teacher, pulls)
            means |= descent.average(terms, cluster)
        return means

    def _pull_back(
        self, stream: Stream, teacher: Stream, pulls: dict[int, list[mx.array]]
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
