import json
import sys

import jsonschema
import pytest

import distq
from tests.generate.answers import ask

PERSON = {
    "type": "object",
    "properties": {
        "é": {"type": "string", "maxLength": 4},
        "n": {"type": "integer", "minimum": -3, "maximum": 120},
    },
    "required": ["é", "n"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"enum": ["日本", None, 2.5]}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-d]{2}-[0-9]$"}]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string"},
]


def test_an_answer_validates_or_ends_for_length(model):
    reasons = []
    for seed in range(10):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        found = ask(model, "dame", 32, seed % 3, json_schema=schema, temp=1.0, seed=seed)
        reasons.append(found.ending.reason)
        if found.ending.reason != "length":
            jsonschema.validate(json.loads(found.text), schema)
    assert set(reasons) == {"end", "length"} and reasons.count("end") >= 6


def test_a_draft_does_not_change_a_greedy_document(model):
    plain, drafted = (ask(model, "dame", 48, drafts, json_schema=PERSON) for drafts in (0, 4))
    assert plain.ids == drafted.ids and drafted.ending.accepted_draft_tokens > 0


def test_a_head_wider_than_the_vocabulary_is_masked(make_model):
    model = distq.load(make_model(vocab_size=512))
    assert ask(model, "dame", json_schema={"const": [1]}, temp=2.0).text == "[1]"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_from_a_file(model, tmp_path, encoding):
    (tmp_path / "schema.json").write_text('{\r\n"const": "é"}', encoding)
    assert ask(model, "dame", json_schema=tmp_path / "schema.json").text == '"é"'


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ('{"type": ', "not valid JSON"),
        ('{"const": NaN}', "not valid JSON"),
        ("absent.json", "cannot be read"),
        ({"type": "banana"}, "banana"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_a_bad_schema_is_refused_at_the_call(model, schema, said):
    with pytest.raises(distq.UsageError, match=said):
        model.generate("dame", json_schema=schema)


def test_a_missing_extra_is_named_with_its_install_line(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(distq.DistqError, match=r'pip install "\.\[schema\]"'):
        model.generate("dame", json_schema={})
