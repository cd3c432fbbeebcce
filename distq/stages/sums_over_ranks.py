"""Sum losses, gradients and Hessians over the ranks, each of which has some of the windows."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx

from distq.cluster import Cluster
from distq.methods import descent, hessians
from distq.methods.hessians import Observation, Statistics
from distq.methods.weights import Weights
from distq.tracing.streams import Batch

# (weights, windows) -> the loss summed over their tokens, and how many tokens that is.
Loss = Callable[[Weights, Batch], tuple[mx.array, int]]


def mean_loss(loss: Loss, weights: Weights, batches: Sequence[Batch], cluster: Cluster) -> float:
    """The loss per token over all ranks' windows. batches: this rank's."""
    terms = (loss(weights, batch) for batch in batches)
    sums = cluster.all_sum({"loss": total, "tokens": mx.array(float(n))} for total, n in terms)
    return float(sums["loss"] / sums["tokens"])


def mean_gradients(
    loss: Loss, minibatches: Iterator[list[Batch]], cluster: Cluster
) -> descent.Gradients:
    """A function that gives the gradient of the loss per token, each time on the next minibatch.

    minibatches: this rank's windows of each, as they run together.
    """

    def of_batch(expand: descent.Expand, variables: Weights, batch: Batch) -> tuple[Weights, int]:
        counted: list[int] = []

        def batch_loss(variables: Weights) -> mx.array:
            total, tokens = loss(expand(variables), batch)
            counted.append(tokens)
            return total

        return mx.grad(batch_loss)(variables), counted[0]

    return lambda expand, variables: average(
        (of_batch(expand, variables, batch) for batch in next(minibatches)), cluster
    )


def average(terms: Iterable[tuple[Weights, int]], cluster: Cluster) -> Weights:
    """Sum (gradients, tokens) and divide by all ranks' tokens: a mean of means would be wrong."""
    counts: list[int] = []

    def counted() -> Iterator[Weights]:
        for gradients, tokens in terms:
            counts.append(tokens)
            yield gradients

    sums = cluster.all_sum_coarsely(counted())
    tokens = sum(cluster.all_gather(sum(counts)))
    return {name: total / tokens for name, total in sums.items()}


def statistics(
    seen: Iterable[Observation], inputs: int, cluster: Cluster, owners: Sequence[int] | None = None
) -> Statistics | None:
    """The Hessian of all ranks' observations, on the owners alone. By default, those are all."""
    ranks = range(cluster.size) if owners is None else owners
    sums = cluster.sum_for(lambda _: ranks, map(hessians.products, seen))
    return hessians.from_sums(sums, inputs) if cluster.rank in ranks else None
