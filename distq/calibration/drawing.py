"""Windows from one source, with an account of what went into them."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distq.calibration import files, hub, local, locating, packing, wikitext, windows
from distq.calibration.overlap import Marks
from distq.calibration.sampling import Sample
from distq.calibration.template import Template
from distq.calibration.turns import Turns
from distq.errors import DistqError
from distq.events import Listener, Notice
from distq.settings.data import Source
from distq.sources.tokenizer import Tokenizer

_MOST_TOKENIZED_WHOLE = 2**23  # characters; a longer text is sampled, as records are


class TooLittleText(DistqError):
    """tokens: the most that could have been asked for."""

    tokens = 0


@dataclass(frozen=True)
class Order:
    """`count` windows of `length` tokens. avoided: the text to keep clear of.

    With that, fewer windows will do. is_scoring: they come from a test split, if there is one.
    is_held_out: they are scored too, but come from the text for training.
    """

    count: int
    length: int
    seed: int
    avoided: Marks | None = None
    is_scoring: bool = False
    is_held_out: bool = False

    @property
    def draw(self) -> tuple[int, int]:
        """Draw windows from a sample, with a seed that differs between calibration and scoring."""
        return self.seed, int(self.is_scoring)


@dataclass(frozen=True)
class Drawn:
    """origin: the records behind the windows, in words. record_marks: see `overlap`.

    kinds: of each window's text, if they differ. chats: see `Packed`.
    """

    name: str
    windows: np.ndarray
    origin: str = ""
    record_marks: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    chats: np.ndarray | None = None


class Drawer:
    def __init__(self, tokenizer: Tokenizer, report: Listener) -> None:
        self._tokenizer, self._report = tokenizer, report
        self._template = Template(tokenizer, report)
        self.bos = leading_bos(tokenizer)
        self.turns = Turns.of(tokenizer)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def draw(self, source: Source, order: Order) -> Drawn:
        scoring = order.is_scoring
        if source.name == "wikitext":
            split = "test" if scoring else "train"
            return self._of_text(f"wikitext ({split})", iter([wikitext.read_split(split)]), order)
        sample = Sample(order.count, order.length, order.draw, self._template)
        if (found := locating.find_files(source)) is None:
            splits = ("test", "validation", "train") if scoring else ("train",)
            dataset = hub.Dataset(source, splits, source.field)
            rows = dataset.records(sample.room, order.seed, self._report)
            sample.add_records(rows, source.field)
            return self._of_sample(dataset.name, sample, order)
        local.remark_on(found, source, self._report)
        if len(found.files) == 1 and locating.format_of(found.files[0], source) == "text":
            return self._of_text(found.name, files.read_text(found.files[0]), order)
        local.read_files(found, source, sample, self._report)
        return self._of_sample(found.name, sample, order)

    def _of_text(self, name: str, chunks: Iterator[str], order: Order) -> Drawn:
        count, length = order.count, order.length
        if order.avoided is None:
            try:
                return Drawn(
                    name, windows.draw(chunks, self.encode, self.bos, count, length, order.seed)
                )
            except windows.TooLittleText as error:
                raise _too_little(name, error.args[0], order) from error
        text = io.StringIO()
        for chunk in chunks:
            text.write(chunk)
            if text.tell() > _MOST_TOKENIZED_WHOLE:
                sample = Sample(count, length, order.draw, self._template)
                sample.add_text(itertools.chain([text.getvalue()], chunks))
                return Drawn(name, self._of_sample(name, sample, order).windows)
        tokens = np.array(self.encode(text.getvalue()), np.int32)
        unseen = tokens[~order.avoided.seen(tokens)]
        found = windows.spread(unseen, self.bos, count, length - 1)
        self._check(name, len(found), len(unseen), len(tokens) - len(unseen), order)
        return Drawn(name, found)

    def _of_sample(self, name: str, sample: Sample, order: Order) -> Drawn:
        for reason, (count, first) in sample.skipped.items():
            self._report(
                Notice(
                    f"{name}: left out {count:,} of the {sample.examined:,} records examined as "
                    f"{reason}. The first is {first}."
                )
            )
        pieces, bos = sample.pieces(), self.bos
        for reason, (_, first) in sample.skipped.items() if not pieces else ():
            if "chat template" in reason:
                raise DistqError(
                    f"Every chat of {name} is {reason}, from {first} on. Change the chats to suit "
                    "the template, repair it, or give plain text."
                )
        if bos is None and any(piece.is_chat for piece in pieces):
            bos = self._template.bos
        turns = self.turns if order.is_scoring or order.is_held_out else None
        packed = packing.pack(
            pieces, self._tokenizer, bos, order.count, order.length, order.avoided, turns
        )
        self._check(name, len(packed.windows), packed.tokens, packed.left_out, order)
        used = len({piece.record for piece in packed.used})
        origin = f"{used:,} of {sample.records:,} records, {len(packed.split):,} of them split"
        marks = sorted({piece.mark for piece in packed.used if piece.mark is not None})
        return Drawn(name, packed.windows, origin, tuple(marks), chats=packed.chats)

    def _check(self, name: str, found: int, tokens: int, left_out: int, order: Order) -> None:
        if found < (order.count if order.avoided is None else 1):
            raise _too_little(name, tokens, order)
        if left_out and order.is_scoring:
            self._report(Notice(f"Left out {left_out:,} tokens in or by calibration text."))
        if found < order.count and order.is_scoring:
            self._report(Notice(f"{name} fills only {found} of {order.count} windows."))


def _too_little(name: str, tokens: int, order: Order) -> DistqError:
    if order.avoided is not None:
        return TooLittleText(
            f"Too little text: {name} has {tokens:,} tokens apart from the calibration text, and "
            f"one window needs {order.length}. Give other --data, or lower --sequence-length."
        )
    error = TooLittleText(
        f"Too little text: {name} has {tokens:,} tokens, and its {order.count} windows of "
        f"{order.length} (held-out ones included) hold {order.count * order.length:,}. Give "
        "more text, or lower --sequence-length or --num-samples."
    )
    error.tokens = tokens
    return error


def leading_bos(tokenizer: Tokenizer) -> int | None:
    """The token that the tokenizer puts before every text, if any. Its id may be 0."""
    bos: int | None = tokenizer.bos_token_id
    return bos if tokenizer.encode("a")[0] == bos else None
