"""Turn `--data` into windows: for calibration, or for scoring. Rank 0 alone runs this."""

import contextlib
import dataclasses
import hashlib
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from distq.backend import device
from distq.calibration import hub, locating, overlap, wikitext, windows
from distq.calibration.default import MIX, OF_CHATS
from distq.calibration.drawing import Drawer, Drawn, Order, TooLittleText
from distq.calibration.turns import Turns
from distq.errors import DistqError, UsageError
from distq.events import Info, Listener, Notice
from distq.generate import self_text
from distq.generate.openings import Openings
from distq.settings import VerifySettings
from distq.settings.data import PAPERS_LENGTH, SCORING_LENGTH, SCORING_WINDOWS, DataSettings, Source
from distq.sources.folder import ModelFolder
from distq.sources.tokenizer import load_tokenizer

_FEWEST_WINDOWS = 3  # two to hold out, and one to calibrate on


@dataclass(frozen=True)
class TextIdentity:
    """Names the tokens behind a result."""

    name: str
    windows: int
    tokens: int
    sha256: str


@dataclass(frozen=True)
class Corpus:
    """windows: (count, length) token ids, with -1 after a chat that stands alone.

    record_marks: of the records in them. kinds: of each window's text, if it is a mix.
    turns: the model's, if it chats. chats: see `Packed`; known only while the text is read.
    """

    name: str
    windows: np.ndarray
    record_marks: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    turns: Turns | None = None
    chats: np.ndarray | None = None

    @staticmethod
    def from_facts(windows: np.ndarray, facts: dict[str, Any]) -> "Corpus":
        marks, kinds = (tuple(facts.get(key, ())) for key in ("records", "kinds"))
        turns = Turns(**facts["turns"]) if facts.get("turns") else None
        return Corpus(facts["name"], windows, marks, kinds, turns)

    def facts(self) -> dict[str, Any]:
        """All but the windows, as JSON values."""
        found = {"name": self.name, "records": list(self.record_marks), "kinds": list(self.kinds)}
        return found | {"turns": self.turns and dataclasses.asdict(self.turns)}

    def identity(self) -> TextIdentity:
        digest = hashlib.sha256(self.windows.astype("<i4").tobytes()).hexdigest()
        return TextIdentity(self.name, len(self.windows), int((self.windows >= 0).sum()), digest)

    def part(self, chosen: range, record_marks: tuple[int, ...] = ()) -> "Corpus":
        """Some of the windows, named for the one source of a mix that they may all come from."""
        own = slice(chosen.start, chosen.stop)
        name, kinds = self.name, self.kinds[own]
        if len(set(kinds)) == 1 and kinds[0] in name.split(" + "):
            name, kinds = kinds[0], ()
        chats = None if self.chats is None else self.chats[own]
        return Corpus(name, self.windows[own], record_marks, kinds, self.turns, chats)

    def with_chats_apart(self, first: int = 0) -> "Corpus":
        """From window `first` on, each chat that has a reply gets a window of its own.

        A model never replies with other chats before it, and a fine-tune may not know how to.
        """
        if self.turns is None or self.chats is None:
            return self
        rows, origins = list(self.windows[:first]), list(range(first))
        for number in range(first, len(self.windows)):
            window, chats = self.windows[number], self.chats[number]
            alone = (window[(chats == one) | (chats < 0)] for one in np.unique(chats[chats > 0]))
            for tokens in [one for one in alone if self.turns.replies(one)] or [window]:
                rows.append(np.pad(tokens, (0, len(window) - len(tokens)), constant_values=-1))
                origins.append(number)
        kinds = tuple(self.kinds[number] for number in origins) if self.kinds else ()
        return dataclasses.replace(self, windows=np.array(rows), kinds=kinds, chats=None)

    def marks(self) -> str:
        """What `verify` needs to keep clear of this text."""
        return overlap.mark(self.windows, self.record_marks)


def window_length(folder: ModelFolder, given: int | None, default: int) -> int:
    context = folder.context_length
    if given is None:
        return min(default, context or default)
    if context is not None and given > context:
        raise UsageError(
            f"--sequence-length {given} is beyond the context of {folder.name}. "
            f"Give at most {context}."
        )
    return given


class Reader:
    """Reads text as one model's tokens."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, report: Listener) -> None:
        self._folder, self._trusted, self._report = folder, trust_remote_code, report
        self.tokenizer = load_tokenizer(folder, trust_remote_code)
        self._drawer = Drawer(self.tokenizer, report)

    def for_calibration(
        self,
        data: DataSettings,
        count: int,
        length: int,
        seed: int,
        held_out: int = 0,
        tops_up: bool = True,
    ) -> Corpus:
        """`count` windows, and then so many to hold out, or fewer if `data` is topped up."""
        order = Order(count + held_out, length, seed)
        if data.sources and count and held_out and tops_up:
            return self._topped_up(data, order, held_out).with_chats_apart(count)
        return self._read(data, order).with_chats_apart(count)

    def fresh(
        self, data: DataSettings, count: int, length: int, seed: int, marks: str, held_out: bool
    ) -> Corpus:
        """Up to `count` windows to train on or hold out, clear of the text behind `marks`."""
        order = Order(count, length, seed, overlap.Marks(marks), is_held_out=held_out)
        corpus = self._read(data, order)
        return corpus.with_chats_apart() if held_out else corpus

    def for_verify(self, settings: VerifySettings, marks: str) -> Corpus:
        default = PAPERS_LENGTH if settings.follows_the_papers else SCORING_LENGTH
        length = window_length(self._folder, settings.sequence_length, default)
        return self.for_scoring(settings, settings.num_samples, length, settings.seed, marks)

    def for_scoring(
        self, data: DataSettings, count: int | None, length: int, seed: int, marks: str
    ) -> Corpus:
        """Windows of `length` + 1 tokens, clear of the calibration text that `marks` stands for.

        WikiText, if asked for alone, comes as the papers cut it instead: in windows of `length`
        tokens, and all of them unless there is a `count`.
        """
        avoided = overlap.Marks(marks)
        if data.follows_the_papers:
            return self._checked(self._as_the_papers(count, length, avoided))
        order = Order(count or SCORING_WINDOWS, length + 1, seed, avoided, True)
        return self._read(data, order).with_chats_apart()

    def in_full(self, data: DataSettings, count: int, length: int, seed: int, marks: str) -> Corpus:
        """As `for_scoring`, and the default text makes up what `data` is short of."""
        order, parts = Order(count, length + 1, seed, overlap.Marks(marks), True), []
        with contextlib.suppress(TooLittleText):
            parts = self._mix(data, order) if data.sources else []
        if short := count - sum(len(part.windows) for part in parts):
            if data.sources:
                self._report(
                    Notice(f"--data is {short} of {count} windows short; the default adds them.")
                )
            parts += self._default(dataclasses.replace(order, count=short))
        return self._joined(parts)

    def built_in(self, length: int, in_full: bool = False) -> Corpus:
        """A short passage, to judge a job that has no data. in_full: repeated to fill a window."""
        text = resources.files(__package__).joinpath("passage.txt").read_text("utf-8")
        tokens = np.array(self._drawer.encode(text), np.int32)
        tokens = np.resize(tokens, max(len(tokens), length * in_full))
        length = length if in_full else min(length, len(tokens) // 2)
        spread = windows.spread(tokens, self._drawer.bos, 2, length - 1)
        return self._checked(Corpus("built-in passage", spread))

    def _checked(self, corpus: Corpus) -> Corpus:
        rows, last = self._folder.vocabulary_size, int(corpus.windows.max())
        if rows is not None and last >= rows:
            raise DistqError(
                f"{corpus.name} has the token {self.tokenizer.decode([last])!r}, whose id "
                f"{last:,} is beyond the {rows:,} rows of the model's embedding table. Give the "
                "model its own tokenizer, resize its embeddings, or give text without that token."
            )
        return corpus

    def _read(self, settings: DataSettings, order: Order) -> Corpus:
        return self._joined(
            self._mix(settings, order) if settings.sources else self._default(order)
        )

    def _joined(self, parts: list[Drawn]) -> Corpus:
        total = sum(len(part.windows) for part in parts)
        for part in parts:
            share = f" ({len(part.windows) / total:.0%})" * (len(parts) > 1)
            origin = f", from {part.origin}" * bool(part.origin)
            tokens = np.count_nonzero(part.windows >= 0)
            self._report(Info(f"{part.name}: {tokens:,} tokens{share}{origin}."))
        kinds = windows.interleave([np.array(p.kinds or [p.name] * len(p.windows)) for p in parts])
        corpus = Corpus(
            " + ".join(part.name for part in parts),
            windows.interleave([part.windows for part in parts]),
            tuple(mark for part in parts for mark in part.record_marks),
            tuple(kinds.tolist()) if len(set(kinds)) > 1 else (),
            self._drawer.turns,
            windows.interleave([0 * p.windows if p.chats is None else p.chats for p in parts]),
        )
        return self._checked(corpus)

    def _topped_up(self, data: DataSettings, order: Order, held_out: int) -> Corpus:
        """The default text makes up what `data` is short of, and none of it is held out."""
        own = self._joined(self._mix(data, order, _FEWEST_WINDOWS))
        if (found := len(own.windows)) == order.count:
            return own
        judges = min(held_out, max(2, found // 4))
        train, kinds = order.count - held_out, own.kinds or (own.name,) * found
        if not (short := train - min(found - judges, train)):
            return own.part(range(train + judges), own.record_marks)
        self._report(
            Notice(
                f"{own.name} fills {1 - short / train:.0%} of the {train} calibration windows, and "
                f"the default text the other {short / train:.0%}. Only {own.name} is held out."
            )
        )
        more = self._joined(self._default(dataclasses.replace(order, count=short)))
        mixed = windows.interleave([own.windows[:-judges], more.windows])
        named = windows.interleave([np.array(kinds[:-judges]), np.array([more.name] * short)])
        return dataclasses.replace(
            own,
            name=f"{own.name} + {more.name}",
            windows=np.concatenate([mixed, own.windows[-judges:]]),
            kinds=(*named.tolist(), *kinds[-judges:]),
            chats=None if own.chats is None else np.concatenate([0 * mixed, own.chats[-judges:]]),
        )

    def _mix(self, settings: DataSettings, order: Order, fewest: int | None = None) -> list[Drawn]:
        """fewest: a source that is short gives what it has, if that is so many windows."""
        named = [
            dataclasses.replace(source, field=source.field or settings.text_field)
            for source in settings.sources
        ]
        for source in named[1:]:  # a mistyped path is not kept waiting for the sources before it
            locating.find_files(source)
        counts = windows.shares([source.weight for source in named], order.count)
        parts = {}
        # The model's own text is the slowest to make, so it waits until the rest is known good.
        for index, source in sorted(enumerate(named), key=lambda item: item[1].name == "self"):
            if counts[index]:
                parts[index] = self._as_many(source, order, counts[index], fewest)
            else:
                self._report(
                    Notice(
                        f"{source.name} gets none of the {order.count} windows. "
                        "Raise its weight, or --num-samples."
                    )
                )
        alike = Counter(part.name for part in parts.values())
        return [
            dataclasses.replace(part, name=f"{part.name} #{index + 1}")
            if alike[part.name] > 1
            else part
            for index, part in sorted(parts.items())
        ]

    def _as_many(self, source: Source, order: Order, count: int, fewest: int | None) -> Drawn:
        try:
            return self._draw(source, dataclasses.replace(order, count=count))
        except TooLittleText as error:
            if fewest is None or (count := error.tokens // order.length) < fewest:
                raise
        return self._draw(source, dataclasses.replace(order, count=count))

    def _default(self, order: Order) -> list[Drawn]:
        """Scoring keeps to WikiText, so that figures of different checkpoints compare."""
        if not order.is_scoring:
            return self._default_mix(order)
        try:
            return [self._draw(Source("wikitext"), order)]
        except hub.Unreachable:
            self._report(
                Notice("WikiText cannot be reached, so the model writes its own text instead.")
            )
        return [self._draw(Source("self"), order)]

    def _default_mix(self, order: Order) -> list[Drawn]:
        if hub.obstacle(wikitext.DATASET):
            self._report(
                Notice("The hub's datasets cannot be reached, so the model writes its own text.")
            )
            return [self._draw(Source("self"), order)]
        wanted = [kind for kind in MIX if self.tokenizer.has_chat_template or kind not in OF_CHATS]
        weights = [MIX[kind].weight for kind in wanted]
        parts, left = {}, dict(zip(wanted, windows.shares(weights, order.count), strict=True))

        def drawn(kind: str, count: int) -> Drawn:
            part = self._drawer.draw(MIX[kind], dataclasses.replace(order, count=count))
            return dataclasses.replace(part, kinds=(kind,) * len(part.windows))

        for kind in [kind for kind, count in left.items() if count and MIX[kind].name != "self"]:
            try:
                parts[kind] = drawn(kind, left[kind])
                del left[kind]
            except DistqError as error:
                self._report(Notice(f"The model writes the {kind} text itself. {error}"))
        try:
            parts |= {"self": self._written(left, order)} if any(left.values()) else {}
        except self_text.NoRoom:
            if "prose" not in parts:
                raise
            kinds = ", ".join(kind for kind, count in left.items() if count)
            self._report(Notice(f"No copy of the model fits, so prose stands in for: {kinds}."))
            parts["prose"] = drawn("prose", len(parts["prose"].windows) + sum(left.values()))
        return list(parts.values())

    def _draw(self, source: Source, order: Order) -> Drawn:
        if source.name != "self":
            return self._drawer.draw(source, order)
        shares = Openings(self.tokenizer, self._drawer.bos).shares
        counts = windows.shares(list(shares.values()), order.count)
        return self._written(dict(zip(shares, counts, strict=True)), order)

    def _written(self, counts: dict[str, int], order: Order) -> Drawn:
        """By the model itself, with so many windows of each kind."""
        kinds = windows.interleave(
            [np.array([kind] * n) for kind, n in counts.items() if n]
        ).tolist()
        starts, longest = Openings(self.tokenizer, self._drawer.bos), max(1, order.length * 3 // 4)
        randoms = [np.random.default_rng([*order.draw, window]) for window in range(len(kinds))]
        openings = [
            map(self._known, starts.of(kind, longest, random))
            for kind, random in zip(kinds, randoms, strict=True)
        ]
        model = self_text.writer(self._folder, self._trusted, order.length, self._report)
        endings = set(self.tokenizer.eos_token_ids)
        found = self_text.sample(model, openings, endings, randoms, order.length, self._report)
        del model
        device.give_back_memory()
        return Drawn("self", found, kinds=tuple(kinds))

    def _known(self, opening: list[int]) -> list[int]:
        self._checked(Corpus("The chat template", np.array([opening])))
        return opening

    def _as_the_papers(self, count: int | None, length: int, avoided: overlap.Marks) -> Corpus:
        """The test split as one text, with a BOS before its first window alone."""
        bos = [] if self._drawer.bos is None else [self._drawer.bos]
        tokens = np.array(bos + self._drawer.encode(wikitext.read_split("test")), np.int32)
        found, whole = windows.consecutive(tokens, count, length), len(tokens) // length
        if not whole:
            raise DistqError(
                f"Too little text: WikiText's test split has {len(tokens):,} tokens, and one "
                f"window needs {length}. Lower --sequence-length."
            )
        self._report(Info(f"wikitext (test): {found.size:,} tokens."))
        if (len(found), length) != (whole, PAPERS_LENGTH):
            self._report(
                Notice(
                    f"Scoring {len(found)} of {whole} windows of {length} tokens. Papers score "
                    f"all, in windows of {PAPERS_LENGTH}, so their figures do not compare."
                )
            )
        if seen := int(avoided.seen(found.ravel()).sum()):
            self._report(
                Notice(f"{seen:,} tokens in or by calibration text are scored, as in the papers.")
            )
        return Corpus("wikitext (test)", found)
