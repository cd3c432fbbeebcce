"""The quantized model as distillation sees it. Gradients go back one block at a time."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import mlx.core as mx

from distq.methods import affine, descent
from distq.methods.weights import Unpacked, Weights, cast_floats, to_float32
from distq.parallel.pipeline import ByWindow
from distq.stages.context import Context
from distq.stages.sums_over_ranks import average
from distq.tracing.backward import pull_through
from distq.tracing.experts import Experts
from distq.tracing.streams import Stream


@dataclass(frozen=True)
class Student:
    """parts: by index, the packed blocks, and at the network's depth the norms that follow them.

    It may hold only a run of them. Its variables are changes to their grids and norms.
    """

    context: Context
    parts: dict[int, Weights]

    def variables(self) -> Weights:
        """The variables at their start, where they change nothing."""
        each = (descent.grid_variables(self._unpacked(index)) for index in self.parts)
        return {name: zeros for variables in each for name, zeros in variables.items()}

    def packed(self, index: int, variables: Weights) -> Weights:
        return self.parts[index] | self.context.pack(self._stored(index, variables))

    def run(self, stream: Stream, variables: Weights) -> Stream:
        """Take a stream through the student's parts, as they would be stored."""
        for index in self.parts:
            stored = self._stored(index, variables)
            if index < stream.network.depth:
                stream = stream.advanced(self._fixed(index) | stored.expand())
            else:
                norms = {n: cast_floats(a, self.context.dtype) for n, a in stored.plain.items()}
                stream = stream.with_outer(stream.outer | norms)
        return stream

    def forward(self, start: Stream, variables: Weights) -> tuple[list[Stream], Stream]:
        """The stream before each of its parts, and after its blocks."""
        before, stream = [], start
        for index in self.parts:
            moved = descent.moved(self._unpacked(index), variables)
            if index < stream.network.depth:
                before.append(stream)
                stream = stream.advanced(self._fixed(index) | moved.expand())
            else:  # sharing the start's tables means that they are expanded only once
                before.append(replace(stream, expanded_outer=start.expanded_outer | moved.plain))
        return before, stream

    def backward(
        self, stream: Stream, variables: Weights, teacher: Stream, leaving: ByWindow
    ) -> tuple[Weights, ByWindow]:
        """One part's gradients of the mean KL over all ranks' tokens, and those of its input.

        stream: before that part. leaving: the gradients of its output, or empty for the head.
        """
        start = self._unpacked(stream.index)
        own = {name: variables[name] for name in descent.grid_variables(start)}

        def expand(some: Weights) -> Weights:
            return descent.moved(start, some).expand()

        weights = expand(own)
        tuned = {name: weight for name, weight in weights.items() if weight.dtype == mx.float32}
        loaded, terms, entering = self._fixed(stream.index) | weights, [], {}
        for window, ids in stream.tokens.items():
            through = partial(pull_through, stream, loaded, (window,), of_weights=tuned)
            backs = [through(leaving[window])] if leaving else []
            for run in () if leaving else stream.position_runs((window,)):
                miss = mx.softmax(stream.logits((window,), run), -1) - mx.softmax(
                    teacher.logits((window,), run), -1
                )
                backs.append(through([miss[None]], positions=run))
            states = zip(*(back.state for back in backs), strict=True)
            entering[window] = [reduce(mx.add, parts) for parts in states]
            summed = {n: reduce(mx.add, (b.weights[n] for b in backs)) for n in backs[0].weights}
            terms.append((descent.pull_back(expand, own, summed), ids.size))
        return average(terms, self.context.cluster), entering

    def _fixed(self, index: int) -> dict[str, mx.array | Experts]:
        return self.context.network.load(self.context.split_fixed(self.parts[index])[1])

    def _unpacked(self, index: int) -> Unpacked:
        """The inverse of packing. Lazy."""
        stored = self.context.split_fixed(self.parts[index])[0]
        rounded, plain = {}, {name: to_float32(array) for name, array in stored.items()}
        for path, precision in self.context.network.precisions_in(stored).items():
            leaves = {
                k: plain.pop(f"{path}.{k}").flatten(0, -2) for k in affine.leaves_of(stored, path)
            }
            rounded[path] = affine.unpack_layer(leaves, precision)
        return Unpacked(rounded, plain)

    def _stored(self, index: int, variables: Weights) -> Unpacked:
        return descent.moved(self._unpacked(index), variables).through(self.context.dtype)
