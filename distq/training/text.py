"""Text that does not run out: the user's or the default, and beside it the source's own.

The source's own text is of many kinds, so a little of it keeps training on one kind from harming
the others. Rank 0 alone runs this.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from distq.calibration import overlap, windows
from distq.calibration.corpus import Corpus, Reader
from distq.calibration.drawing import TooLittleText
from distq.events import Listener, Notice
from distq.generate.self_text import NoRoom
from distq.settings.data import DataSettings

_OWN = DataSettings(data="self")
_HELD_OUT, _SECOND_KIND, _OWN_SHARE = 12, 1 / 3, 1 / 8  # windows, and two shares
_LEAST_LOT = 16  # scraps between earlier windows would each take a round, which reads the source


@dataclass(frozen=True)
class Text:
    """calibrated: the marks of the text that the checkpoint was made on. Only rank 0 reads."""

    reader: Reader | None
    data: DataSettings
    length: int
    seed: int
    calibrated: str
    report: Listener

    def held_out(self) -> Corpus:
        """Text that the checkpoint was fitted to serves only where there is no other."""
        assert self.reader is not None
        unseen = self._drawn(self.data, _HELD_OUT, 0, self.calibrated, held_out=True)
        return unseen or self.reader.fresh(self.data, _HELD_OUT, self.length, self.seed, "", True)

    def second_kind(self, held_out: Corpus) -> Corpus:
        """More held-out text, which shows harm to other kinds. Empty beside a mix."""
        assert self.reader is not None
        if len(set(held_out.kinds)) > 1:
            return Corpus("", held_out.windows[:0])
        count = round(_SECOND_KIND * max(held_out.identity().tokens / self.length, _HELD_OUT))
        own = None if held_out.name == "self" else self._drawn(_OWN, count, 1, "")
        return replace(own, kinds=()) if own else self.reader.built_in(self.length, in_full=True)

    def lot(self, number: int, count: int, held_out: str, trained: str) -> Corpus:
        """About `count` windows: new ones, or else those that only a pass has seen.

        The strings are marks.
        """
        seen, least = overlap.joined(held_out, trained), min(count, _LEAST_LOT) if trained else 1
        avoided = dict.fromkeys((overlap.joined(self.calibrated, seen), seen))  # may be the same
        drawn = (self._drawn(self.data, count, 2 * number, marks) for marks in avoided)
        if main := next((one for one in drawn if one and len(one.windows) >= least), None):
            own = round(len(main.windows) * _OWN_SHARE) * (len(set(main.kinds)) < 2)
        else:
            self.report(Notice("The text is used up. It comes again, with more of the source's."))
            main = self._drawn(self.data, -(-count // 2), 2 * number, held_out)
            own = count - len(main.windows) if main else count
        written = self._drawn(_OWN, own, 2 * number + 1, "") if own else None
        if not (parts := [part for part in (main, written) if part]):
            raise TooLittleText(
                "Too little text: none is left beside what is held out, and the source has no room "
                "to write its own. Give more --data, or raise --max-memory."
            )
        random = np.random.default_rng((self.seed, number))
        mixed = windows.interleave([random.permutation(part.windows) for part in parts])
        return Corpus(parts[0].name, mixed, parts[0].record_marks)

    def _drawn(
        self, data: DataSettings, count: int, draw: int, avoided: str, held_out: bool = False
    ) -> Corpus | None:
        assert self.reader is not None
        seed = int(np.random.default_rng((self.seed, draw)).integers(2**31))
        try:
            with contextlib.suppress(TooLittleText):
                return self.reader.fresh(data, count, self.length, seed, avoided, held_out)
        except NoRoom:
            if data is not _OWN:
                raise
            self.report(Notice("The source has no room to write a second kind of text."))
        return None
