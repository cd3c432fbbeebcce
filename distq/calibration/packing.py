"""Pack pieces of text into full windows, so that no window needs a mask."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from distq.calibration.overlap import Marks
from distq.calibration.sampling import Piece
from distq.calibration.turns import Turns
from distq.calibration.windows import Encode, with_bos
from distq.sources.tokenizer import Tokenizer


@dataclass
class Packed:
    """windows: (at most count, length). tokens: all at hand. left_out: as calibration text.

    chats: for each token of the windows, the number of its chat from 1, -1 for a BOS, or else 0.
    """

    windows: np.ndarray
    chats: np.ndarray
    used: list[Piece] = field(default_factory=list)
    split: set[int] = field(default_factory=set)
    tokens: int = 0
    left_out: int = 0


def pack(
    pieces: Iterable[Piece],
    tokenizer: Tokenizer,
    bos: int | None,
    count: int,
    length: int,
    avoided: Marks | None,
    turns: Turns | None,
) -> Packed:
    """Each window has `bos` once, at its start, and each piece ends with an end of text.

    A piece longer than a window runs on in the next. What a shorter one has over waits until the
    pieces run out, so that windows open where records do. Windows of such remnants come first,
    since the last are held out. With `turns`, no reply is cut, and -1 fills the room left.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    eos = tokenizer.eos_token_id
    ending = encode("\n\n") if eos in (None, bos) else [eos]
    endings = {*tokenizer.eos_token_ids, *tokenizer.all_special_ids} - {bos}
    body = length - (bos is not None)
    packed = Packed(np.zeros(0), np.zeros(0))
    stream: list[int] = []
    spare: list[int] = []
    chats: list[int] = []
    for piece in pieces:
        if len(stream) >= count * body:
            break
        whole = encode(piece.text)
        while whole and whole[0] == bos:
            del whole[0]
        tokens = whole if avoided is None else _unseen(whole, piece, avoided, encode)
        packed.left_out += len(whole) - len(tokens)
        if not tokens:
            continue
        if endings.isdisjoint(tokens[-2:]):  # templates put a newline after theirs
            tokens += ending
        room = body - len(stream) % body
        if turns and room < len(tokens) <= body and turns.replies(np.array(tokens)):
            stream, chats, room = stream + [-1] * room, chats + [0] * room, body
        packed.used.append(piece)
        if len(tokens) > room or not piece.is_whole:
            packed.split.add(piece.record)
        if len(tokens) < body:
            spare += tokens[room:]
            del tokens[room:]
        stream += tokens
        chats += [len(packed.used) * piece.is_chat] * len(tokens)
    packed.tokens = len(stream) + len(spare)
    full = min(count, packed.tokens // body)

    def rows(values: list[int]) -> np.ndarray:
        whole = np.array(values[: full * body], np.int32).reshape(full, body)
        return np.roll(whole, max(full - len(stream) // body, 0), 0)

    packed.windows = with_bos(rows(stream + spare), bos)
    packed.chats = with_bos(rows(chats + [0] * len(spare)), None if bos is None else -1)
    return packed


def _unseen(tokens: list[int], piece: Piece, avoided: Marks, encode: Encode) -> list[int]:
    if piece.mark is not None and (avoided.has_records or piece.is_chat):
        return [] if avoided.holds(piece.mark) else tokens
    before, after = map(encode, piece.around)
    seen = avoided.seen(np.array(before + tokens + after, np.int32))[len(before) :]
    return list(itertools.compress(tokens, ~seen))
