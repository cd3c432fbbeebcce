import shutil

import pytest

from distq.calibration.shapes import understand
from distq.calibration.template import Template
from distq.errors import DistqError

TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
PARTS = [{"type": "text", "text": "Q"}]
CUTS = "{% for m in messages %}[{{ m.role }}]{{ m.content.rpartition('</think>')[2] }}{% endfor %}"


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, "Q"),
        ({"Instruction": "Q", "input": "more", "output": "A"}, "Q\n\nmore"),
        ({"instruction": "Q", "context": "more", "response": "A"}, "Q\n\nmore"),
        ({"question": "Q", "answer": "A"}, "Q"),
        ({"input": "Q", "output": "A"}, "Q"),
        ({"prompt": "A scaffold around Q", "instruction": "Q", "response": "A"}, "Q"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q"),
        ({"prompt": "Q", "chosen": TURNS, "rejected": TURNS[:1]}, "Q"),
        ({"prompt": TURNS[:1], "chosen": TURNS[1:]}, "Q"),
        ({"chosen": TURNS, "rejected": []}, "Q"),
        ({"prompt": PARTS, "completion": "A"}, "Q"),
        ({"conversation": [{"role": "user", "content": PARTS}, TURNS[1]]}, "Q"),
    ],
)
def test_common_shapes_are_chats(record, asked):
    assert understand(record, None, "here").messages == [TURNS[0] | {"content": asked}, TURNS[1]]


def test_a_text_field_still_comes_first():
    assert understand({"instruction": "Q", "output": "A", "text": "T"}, None, "here") == "T"


@pytest.fixture
def with_template(listening, llama, tmp_path):
    def make(template):
        folder = shutil.copytree(llama, tmp_path / "model")
        (folder / "chat_template.jinja").write_text(template)
        return listening(folder)

    return make


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>so \\1</think>A"},
        {"content": "A", "reasoning_content": "so \\1"},
        {"content": [{"type": "thinking", "thinking": "so \\1"}, {"type": "text", "text": "A"}]},
    ],
)
def test_thinking_that_the_template_cuts_is_put_back(with_template, answer):
    said, chat = [], understand({"messages": [TURNS[0], TURNS[1] | answer]}, None, "here")
    text = Template(with_template(CUTS).tokenizer, said.append).render(chat)
    assert text == "[user]Q[assistant]<think>so \\1</think>A" and "put back" in said[0].text


@pytest.mark.parametrize("data", ["chats", "self"])
def test_a_template_that_raises_is_named(with_template, jsonl, data):
    reader = with_template("{{ raise_exception('no such role') }}")
    data = jsonl("a.jsonl", [{"messages": TURNS}] * 9) if data == "chats" else data
    with pytest.raises(DistqError, match=r"template.*no such role"):
        reader.for_calibration(data, 2, 8, 0)


def test_ids_beyond_the_table_are_named(listening, make_model, text_file):
    with pytest.raises(DistqError, match="beyond the 300 rows of the model's embedding table"):
        listening(make_model(vocab_size=300)).for_calibration(str(text_file), 4, 32, 0)
