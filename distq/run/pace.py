"""Keep a pass to its time by the clock: each block takes the gradient steps that there is time for.

No plan knows a machine's speed to within a few percent, nor what else will run on it.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from distq.cluster import Cluster
from distq.plan.cost import STEPPING
from distq.run import timing

_FIRST_SHARE, _LEAST_SHARE = 1 / 3, 1 / 16
_MEMORY = 0.7  # of earlier blocks, as other programs come and go


@dataclass
class Pace:
    """deadline: of the last block, by `time.monotonic`. Without one, blocks take all their steps.

    The rest are fading sums over the blocks that took steps: their number, their shares of the
    planned steps, and their seconds in those and in all else.
    """

    deadline: float | None = None
    blocks: float = 0
    shares: float = 0
    stepping: float = 0
    other: float = 0

    @contextlib.contextmanager
    def block(self, left: int, cluster: Cluster) -> Iterator[float]:
        """Gives the share of its planned steps that a block may take. left: with this one."""
        share = 1.0 if self.deadline is None else cluster.lead(lambda: self._share(left))
        began, before = time.monotonic(), timing.spent(STEPPING)
        yield share
        if stepping := timing.spent(STEPPING) - before:  # a block from the journal says nothing
            self.blocks = _MEMORY * self.blocks + 1
            self.shares = _MEMORY * self.shares + share
            self.stepping = _MEMORY * self.stepping + stepping
            self.other = _MEMORY * self.other + time.monotonic() - began - stepping

    def _share(self, left: int) -> float:
        if self.deadline is None or not self.blocks:
            return _FIRST_SHARE
        spare = (self.deadline - time.monotonic()) / left - self.other / self.blocks
        return min(max(spare * self.shares / self.stepping, _LEAST_SHARE), 1)
