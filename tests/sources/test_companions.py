import json
import shutil

import pytest
from mlx_lm.utils import load_tokenizer

from distq.sources import companions
from distq.sources.locating import locate
from tests import tiny
from tests.sources.test_adapter import peft

CHAT = [{"role": "user", "content": "dame"}]
CODE = """
import os

from transformers import PreTrainedTokenizer


class Letters(PreTrainedTokenizer):
    vocab_files_names = {"letters": "letters.ranks"}

    def __init__(self, letters, **settings):
        with open(letters) as first, open(os.path.dirname(letters) + "/" + "more.dat") as second:
            self.letters = ["</s>", *first.read(), *second.read()]
        super().__init__(**settings)

    def train(self):
        return open("corpus.txt")

    @property
    def vocab_size(self):
        return len(self.letters)

    def get_vocab(self):
        return {letter: number for number, letter in enumerate(self.letters)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, number):
        return self.letters[number]
"""


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_a_custom_tokenizer_takes_the_files_that_it_needs_and_no_others(
    quantize, llama, stand_in, tmp_path, monkeypatch, on_the_hub
):
    for module in ("dynamic_module_utils", "utils"):
        monkeypatch.setattr(f"transformers.{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("token*"))
    settings = {"auto_map": {"AutoTokenizer": ["letters.Letters", None]}, "eos_token": "</s>"}
    needed = {"letters.py": CODE, "letters.ranks": "aeiou .", "more.dat": "bdklmnrst"}
    needed["tokenizer_config.json"] = json.dumps(settings)
    for name, text in (needed | {"corpus.txt": "private"}).items():
        (source / name).write_text(text)
    stand_in.repositories["lab/tiny"] = {"private": False, "files": tiny.contents(source)}

    model = "lab/tiny" if on_the_hub else source
    out, _ = quantize(model, "--preset", "nearest", "--trust-remote-code")
    assert needed.keys() <= tiny.contents(out).keys() and not (out / "corpus.txt").exists()
    assert load_tokenizer(out, {"trust_remote_code": True}).encode("bad") == [8, 1, 9]


@pytest.mark.parametrize("saved", ["template", "in its config", "whole"])
def test_an_adapters_template_and_stop_token_hold(quantize, make_model, tmp_path, saved):
    adapter, template = peft(tmp_path / "adapter"), "{{ messages[0].content }}<s>"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<s>"}
    if saved == "whole":
        tiny.save_tokenizer(adapter, seed=3)
    if saved == "in its config":
        settings["chat_template"] = template
    else:
        (adapter / "chat_template.jinja").write_text(template)
    if saved != "template":
        (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    (adapter / "train.py").touch()

    source = make_model(chat=True, eos_token_id=1)
    out, _ = quantize(source, "--preset", "nearest", "--adapter-path", adapter)
    found = load_tokenizer(out)
    assert found.apply_chat_template(CHAT, tokenize=False) == "dame<s>"
    assert found.get_vocab() == load_tokenizer(adapter if saved == "whole" else source).get_vocab()
    assert not (out / "train.py").exists()
    if saved != "template":
        assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [0, 1]}


def test_a_file_that_the_cache_lacks_is_not_left_out_offline(stand_in, make_model, monkeypatch):
    files = tiny.contents(make_model(chat=True))
    stand_in.repositories["lab/tiny"] = {"private": False, "files": files}
    (locate("lab/tiny").path / "chat_template.jinja").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(companions.DistqError, match=r"chat_template\.jinja of lab/tiny is not in"):
        companions.read(locate("lab/tiny"), False)


def test_licences_are_told_from_data_and_paths_from_tokens():
    licences = ["LICENSE", "license.md", "LICENSE-MODEL", "MODEL_LICENSE", "THIRD_PARTY_NOTICES.md"]
    others = ["license_plates.txt", "LICENSE_KEYS.json", "Notice to staff.txt", "LICENSE.csv"]
    assert list(filter(companions.is_licence, licences + others)) == licences
    kept = {"eos_token": "/a/b", "additional_special_tokens": ["./x"], "mode": "/think"}
    private = {"_name_or_path": "runs/a", "out": "~/a", "logs": "C:\\a", "base": "/home/a"}
    assert companions.without_paths({"inner": [kept | private]}) == {"inner": [kept]}


def test_stop_tokens_are_never_lost_to_the_way_that_their_file_was_saved(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "generation_config.json").write_text('{"eos_token_id": 7}', "utf-8-sig")
    copied = companions.read(locate(str(source)), False)["generation_config.json"]
    assert json.loads(copied.decode()) == {"eos_token_id": 7}
    for text in ('{"eos_token_id": 7,}', '{"eos_token_id": ["7"]}'):
        (source / "generation_config.json").write_text(text)
        with pytest.raises(companions.DistqError, match=r"generation_config\.json"):
            companions.read(locate(str(source)), False)
