"""Bring each part's tensors to the ranks: from a rank's own disk, or else from rank 0.

They travel as the files hold them, and the rank that uses them expands them.
"""

import contextlib
import copy
import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import IO

import mlx.core as mx

from distq.backend.device import dtype_named
from distq.cluster import Cluster, wire
from distq.cluster.transfers import FileRange, Message, Transfers
from distq.errors import DistqError
from distq.sources import reading
from distq.sources.folder import ModelFolder
from distq.sources.headers import Tensor, load_unnamed, places_in
from distq.sources.hub import hub_cache
from distq.sources.identity import folder_digest
from distq.sources.weights import Dtypes
from distq.tracing.model import TracedModel
from distq.tracing.network import Part


class SharedModel(TracedModel):
    """A model whose files only rank 0 needs.

    The ranks of one cluster read the same parts in the same order, and pass them on in a tree. So
    rank 0 sends a part once, however many ranks lack it.

    keeps_blocks: blocks that have come stay on disk, to be read again. The tables always do.
    """

    keeps_blocks = False

    def __init__(
        self, folder: ModelFolder, trusted: bool, cluster: Cluster, work_dir: str | None = None
    ) -> None:
        super().__init__(folder, trusted, cluster)
        self._has_files = any(path.is_dir() for path in _places(folder))  # a guess, until `fetch`
        self._copy, self._work_dir = folder, work_dir
        self._transfers: Transfers | None = None
        self._prefix, self._sender, self._receivers = "", 0, 0
        self._kinds: wire.Kinds = {}
        self._tensors: dict[str, Tensor] = {}
        self._arriving: dict[Part, Future[IO[bytes]]] = {}
        self._kept: dict[Part, Future[IO[bytes]]] = {}
        self._held: dict[Part, IO[bytes]] = {}

    @property
    def is_local(self) -> bool:
        return self._has_files or len(self._held) > self.network.depth

    def fetch(self) -> Dtypes:
        dtypes = super().fetch()
        if self.cluster.size > 1 and self._transfers is None:
            self._find_copies()
        self._join_the_tree()
        return dtypes

    def on(self, cluster: Cluster) -> "SharedModel":
        """The same model for some of the ranks. One by itself is served by rank 0."""
        if cluster is self.cluster:
            return self
        moved = copy.copy(self)
        moved.cluster = cluster
        moved._arriving = {part: self._kept.pop(part) for part in list(self._kept)}
        moved._join_the_tree()
        return moved

    def prefetch(self, part: Part, keep: bool = False) -> None:
        """Have a part travel while this rank works. keep: it will read the part again, alone."""
        if self.is_local or self._transfers is None or part in self._held:
            return
        transfers, name, receivers = self._transfers, f"{self._prefix}{part}", self._receivers

        def pass_on(arrival: Future[IO[bytes]]) -> None:
            if not arrival.exception():
                transfers.send(name, [FileRange.of(arrival.result())], receivers)

        if part not in self._arriving:
            self._arriving[part] = transfers.receive(name, self._sender, self._work_dir)
            self._arriving[part].add_done_callback(pass_on)
        if keep:
            self._kept[part] = self._arriving[part]

    def _release(self, part: Part, then: int) -> Callable[[], reading.Release]:
        """Waits for a part that this rank lacks. The other parts' tensors then read as zeros."""
        self.prefetch(part)
        file = self._held.get(part)
        if part in self._arriving:
            file = self._arriving.pop(part).result()
            self._held |= {part: file} if part is None or self.keeps_blocks else {}
            if then in range(self.network.depth):
                self.prefetch(then)

        def opened() -> reading.Release:
            if file is None:
                return reading.released(self._copy)
            zeros = {n: mx.zeros(shape, dtype_named(t)) for n, (shape, t) in self._kinds.items()}
            return reading.Release(self._copy, zeros | load_unnamed(file)[0], self._tensors)

        return opened

    def _find_copies(self) -> None:
        """Once rank 0 has the weights, the others look for a copy of their own."""
        cluster, folder = self.cluster, self.folder
        self._transfers = transfers = cluster.transfers
        self._prefix, stamp = cluster.lead(lambda: (transfers.new_name(), _stamp(folder)))
        copies = (replace(folder, path=path) for path in _places(folder))
        own = (
            next((one for one in copies if _stamp(one) == stamp), None) if cluster.rank else folder
        )
        self._copy, self._has_files = own or folder, own is not None
        if folder.adapter and cluster.rank:
            arrived = transfers.receive(f"{self._prefix}adapter", 0, self._work_dir).result()
            self._copy = replace(self._copy, adapter=replace(folder.adapter, copy=arrived))
        elif folder.adapter:
            transfers.send(f"{self._prefix}adapter", [FileRange.of(folder.adapter.file)], None)
        if not all(cluster.all_gather(self.is_local)):
            self._kinds, self._tensors = cluster.lead(lambda: self._send_every_part(transfers))

    def _join_the_tree(self) -> None:
        cluster, self._sender, self._receivers = self.cluster, 0, 0
        if cluster.size > 1 and self._transfers:
            self._transfers = cluster.transfers
            lacking = [r for r, has in enumerate(cluster.all_gather(self.is_local)) if not has]
            if not self.is_local:
                self._held.clear()  # a part that it held would not be passed on
                place = lacking.index(cluster.rank)
                self._sender = lacking[(place - 1) // 2] if place else 0
                self._receivers = len(lacking[2 * place + 1 : 2 * place + 3])

    def _send_every_part(self, transfers: Transfers) -> tuple[wire.Kinds, dict[str, Tensor]]:
        """Each goes to whoever asks for it. Returns what the files' headers say."""
        release, by_part = reading.released(self.folder), defaultdict(list)
        held = self.folder.tensors().items()
        spans = {
            name: FileRange(file, *place)
            for file, own in held
            for name, *place in places_in(file)
            if name in own
        }
        for name, array in self.files.open(release).items():
            by_part[self.network.part_of(name)].append(array)
        for part in (None, *range(self.network.depth)):
            names = reading.behind(release, by_part[part]) if by_part[part] else []
            message = _as_a_file({name: (release.tensors[name], spans[name]) for name in names})
            transfers.send(f"{self._prefix}{part}", message, None)
        return wire.kinds_of(release.arrays), release.tensors


def _places(folder: ModelFolder) -> list[Path]:
    """Where a rank may have a copy: at rank 0's path, or in a hub cache of its own."""
    cached = hub_cache() / f"models--{folder.name.replace('/', '--')}" / "snapshots"
    return [folder.path, *([cached / folder.revision] if folder.revision else [])]


def _stamp(folder: ModelFolder) -> object:
    """What a copy must match. None if there is no whole one."""
    with contextlib.suppress(OSError, ValueError, DistqError):
        sizes = {file.name: file.stat().st_size for file in folder.stored_files()}
        return sizes, folder.revision or folder_digest(folder)
    return None


def _as_a_file(tensors: dict[str, tuple[Tensor, FileRange]]) -> Message:
    """A safetensors file. The library's own writer would need them in memory."""
    header, end = {}, 0
    for name, (tensor, _) in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return [len(text).to_bytes(8, "little"), text, *(span for _, span in tensors.values())]
