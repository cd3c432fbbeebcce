import random

import mlx_lm
import pytest
from mlx_lm import tokenizer_utils
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from distq.generate.detokenizer import TextStream

ALPHABET = "ab\né日本🙂"


def byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "b": 257, "ab": 258}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return tokenizer_utils.TokenizerWrapper(wrapped, tokenizer_utils.SPMStreamingDetokenizer)


@pytest.fixture(scope="module", params=["byte-level", "byte fallback", "any other"])
def tokenizer(request, llama):
    byte_level = mlx_lm.utils.load_tokenizer(llama)
    if request.param == "any other":
        return tokenizer_utils.TokenizerWrapper(byte_level._tokenizer)
    return byte_level if request.param == "byte-level" else byte_fallback()


def streamed(tokenizer, tokens, stops):
    stream, pieces = TextStream(tokenizer, stops), []
    for token in tokens:
        pieces.append(stream.add(token))
        if stream.stopped_by:
            break
    return [*pieces, stream.finish()], stream.stopped_by


def test_a_stop_string_is_caught_across_tokens_and_never_shown(tokenizer):
    draw, split = random.Random(0), 0
    for _ in range(300):
        text = "".join(draw.choices(ALPHABET, k=24))
        at = draw.randrange(20)
        stops = ["".join(draw.choices(ALPHABET, k=3)), text[at : at + draw.randint(1, 5)]]
        stops = stops[: draw.randint(1, 2)]
        pieces, stop = streamed(tokenizer, tokenizer.encode(text, add_special_tokens=False), stops)
        heads = (text[:end] for end in range(len(text) + 1))
        head = next((head for head in heads if head.endswith(tuple(stops))), text)
        assert stop == max((s for s in stops if head.endswith(s)), key=len, default=None)
        assert "".join(pieces) == head.removesuffix(stop or "")
        split += bool(stop) and len(tokenizer.encode(stop, add_special_tokens=False)) > 1
    assert split > 100


def test_no_piece_holds_part_of_a_character_wherever_the_tokens_end(tokenizer):
    draw, cut_inside = random.Random(1), 0
    for _ in range(300):
        text = "".join(draw.choices(ALPHABET, k=12))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        tokens = tokens[: draw.randint(1, len(tokens))]
        shown = "".join(streamed(tokenizer, tokens, ["本本本x"])[0])
        whole = tokenizer.encode(shown, add_special_tokens=False)
        assert text.startswith(shown) and len(tokens) - len(whole) < 4
        cut_inside += len(whole) < len(tokens)
    assert cut_inside > 100
