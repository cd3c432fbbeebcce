"""Bring each part's tensors to the ranks: from a rank's own disk, or else by post from rank 0.

They travel as the files hold them, and the rank that uses them expands them.
"""

import contextlib
import copy
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import IO

import mlx.core as mx

from distq.backend.device import dtype_named
from distq.cluster import Cluster, wire
from distq.cluster.post import Parcel, Post, Stretch
from distq.errors import DistqError
from distq.sources import reading
from distq.sources.folder import ModelFolder, hub_cache
from distq.sources.headers import Tensor, load_unnamed, read_header
from distq.sources.identity import folder_digest


class Supply:
    """Ranks of one cluster ask for the same parts in the same order, and pass them on in a tree.

    So rank 0 sends a part once, however many ranks lack it.
    """

    def __init__(self, folder: ModelFolder, work_dir: str | None) -> None:
        self._folder, self._work_dir = folder, work_dir
        self.is_local = any(path.is_dir() for path in _places(folder))  # a guess, until `connect`
        self._post: Post | None = None
        self._name, self._sender, self._receivers = "", 0, 0
        self._kinds: wire.Kinds = {}
        self._tensors: dict[str, Tensor] = {}
        self._ordered: dict[Hashable, Future[IO[bytes]]] = {}
        self._kept: dict[Hashable, Future[IO[bytes]]] = {}

    def connect(
        self, tensors_by_part: Callable[[], Mapping[Hashable, list[str]]], cluster: Cluster
    ) -> None:
        """Once rank 0 has the weights. It alone calls `tensors_by_part`."""
        if cluster.size == 1 or self._post:
            return
        self._post, folder = cluster.post, self._folder
        self._name, stamp = cluster.lead(lambda: (cluster.post.new_name(), _stamp(folder)))
        copies = (replace(folder, path=path) for path in _places(folder))
        own = (
            next((one for one in copies if _stamp(one) == stamp), None) if cluster.rank else folder
        )
        self._folder, self.is_local = own or folder, own is not None
        if folder.adapter and cluster.rank:
            arrived = self._post.order(f"{self._name}adapter", 0, self._work_dir).result()
            self._folder = replace(self._folder, adapter=replace(folder.adapter, copy=arrived))
        elif folder.adapter:
            self._post.offer(f"{self._name}adapter", [Stretch.of(folder.adapter.file)], None)
        if not all(cluster.all_gather(self.is_local)):
            self._kinds, self._tensors = cluster.lead(lambda: self._offer(tensors_by_part()))
        self._join(cluster)

    def on(self, cluster: Cluster) -> "Supply":
        """For some of the ranks. One by itself is served by rank 0."""
        moved = copy.copy(self)
        moved._ordered = {part: self._kept.pop(part) for part in list(self._kept)}
        moved._join(cluster)
        return moved

    def expect(self, part: Hashable) -> None:
        """Have a part travel while this rank works."""
        if self.is_local or self._post is None or part in self._ordered:
            return
        post, name, receivers = self._post, f"{self._name}{part}", self._receivers

        def pass_on(arrival: Future[IO[bytes]]) -> None:
            if not arrival.exception():
                post.offer(name, [Stretch.of(arrival.result())], receivers)

        self._ordered[part] = post.order(name, self._sender, self._work_dir)
        self._ordered[part].add_done_callback(pass_on)

    def keep(self, part: Hashable) -> None:
        """Leave a part that is about to be taken on disk, for this rank to use by itself later."""
        self.expect(part)
        if part in self._ordered:
            self._kept[part] = self._ordered[part]

    def take(self, part: Hashable) -> Callable[[], reading.Release]:
        """Waits for a part. The result opens the release anew, with zeros for what is not here."""
        self.expect(part)
        if part not in self._ordered:
            return lambda: reading.released(self._folder)
        file = self._ordered.pop(part).result()

        def opened() -> reading.Release:
            zeros = {n: mx.zeros(shape, dtype_named(t)) for n, (shape, t) in self._kinds.items()}
            return reading.Release(self._folder, zeros | load_unnamed(file)[0], self._tensors)

        return opened

    def _join(self, cluster: Cluster) -> None:
        self._sender, self._receivers = 0, 0
        if cluster.size > 1 and self._post:
            self._post = cluster.post
            lacking = [r for r, has in enumerate(cluster.all_gather(self.is_local)) if not has]
            if not self.is_local:
                place = lacking.index(cluster.rank)
                self._sender = lacking[(place - 1) // 2] if place else 0
                self._receivers = len(lacking[2 * place + 1 : 2 * place + 3])

    def _offer(self, by_part: Mapping[Hashable, list[str]]) -> tuple[wire.Kinds, dict[str, Tensor]]:
        assert self._post is not None
        release = reading.released(self._folder)
        stretches = dict(item for file in self._folder.weight_files() for item in _stretches(file))
        for part, names in by_part.items():
            parcel = _as_a_file({name: (release.tensors[name], stretches[name]) for name in names})
            self._post.offer(f"{self._name}{part}", parcel, None)
        return wire.kinds_of(release.arrays), release.tensors


def _places(folder: ModelFolder) -> list[Path]:
    """Where a rank may have a copy: at rank 0's path, or in a hub cache of its own."""
    cached = hub_cache() / f"models--{folder.name.replace('/', '--')}" / "snapshots"
    return [folder.path, *([cached / folder.revision] if folder.revision else [])]


def _stamp(folder: ModelFolder) -> object:
    """What a copy must match. None if there is no whole one."""
    with contextlib.suppress(OSError, ValueError, DistqError):
        sizes = {file.name: file.stat().st_size for file in folder.weight_files()}
        return sizes, folder.revision or folder_digest(folder)
    return None


def _stretches(file: Path) -> Iterator[tuple[str, Stretch]]:
    """Tensors follow one another without gaps, up to the file's end."""
    tensors = read_header(file).tensors
    start = file.stat().st_size - sum(tensor.nbytes for tensor in tensors.values())
    for name, tensor in tensors.items():
        yield name, Stretch(file, start, tensor.nbytes)
        start += tensor.nbytes


def _as_a_file(tensors: dict[str, tuple[Tensor, Stretch]]) -> Parcel:
    """A safetensors file. The library's own writer would need them in memory."""
    header, end = {}, 0
    for name, (tensor, _) in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return [len(text).to_bytes(8, "little"), text, *(stretch for _, stretch in tensors.values())]
