"""Whatever way records are saved, they read back as they were, or the message names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest

from distq.calibration import files, records, shapes
from distq.calibration.local import read_records
from distq.errors import DistqError
from distq.events import ignore
from distq.settings.data import DataSettings

WORDS = ["café", "日本語", "🙂", "a,b", "c;d", "e\tf", "g|h", '"q"', "\n", "\\", "{", "]", "\u2028"]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path, options=""):
    (source,) = DataSettings(data=f"{path}{options}").sources
    found = read_records(path, source, ignore)
    return [shapes.understand(record.load(), source.field, record.where) for record in found]


def some_texts(chance):
    return [
        " ".join([*chance.choices(WORDS, k=chance.randrange(8)), f"end{n}"])
        for n in range(chance.randrange(1, 12))
    ]


def as_jsonl(texts, name, chance):
    lines = [json.dumps({"id": 1, name: t}, ensure_ascii=chance.random() < 0.5) for t in texts]
    return chance.choice(["", "\n"]) + chance.choice(["\n", " \n\n"]).join(lines)


def as_json(texts, name, chance):
    rows = [{name: text, "meta": {"n": [1.5e10, None, True]}} for text in texts]
    whole = chance.choice([rows, texts, {"version": 1, "data": rows}])
    return json.dumps(whole, indent=chance.choice([2, "\t"]), ensure_ascii=chance.random() < 0.5)


def as_table(texts, name, chance):
    out = io.StringIO(chance.choice(["", "My export\n\n", "sep=;\n", "Notes, 2024;;\n"]))
    out.seek(0, io.SEEK_END)
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    table = csv.writer(out, delimiter=chance.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    columns = chance.sample(["id", "a note", name], 3) if chance.random() < 0.7 else [name]
    table.writerow(columns)
    for text in texts:
        table.writerow([text if column == name else "1,5" for column in columns])
        if chance.random() < 0.2:
            table.writerow(chance.choice([[], [""] * len(columns)]))
    return out.getvalue()


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".jsonl", as_jsonl),
        (".json", as_jsonl),
        (".JSON", as_json),
        (".jsonl", as_json),
        (".csv", as_table),
        (".tsv", as_table),
    ],
)
def test_records_as_people_save_them_read_back(tmp_path, monkeypatch, suffix, write):
    for seed in range(100):
        chance = random.Random(seed)
        monkeypatch.setattr(files, "_LONGEST_PIECE", chance.choice([7, 61, 2**16]))
        texts = some_texts(chance)
        saved = write(texts, chance.choice(["text", "Text", "TEXT"]), chance)
        saved = saved.replace("\n", chance.choice(["\n", "\r\n", "\r"]))
        encoded = saved.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        packed, pack = chance.choice(list(PACKERS.items()))
        path = tmp_path / f"{seed}{suffix}{packed}"
        path.write_bytes(pack(encoded))
        assert read(path) == texts, seed


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".jsonl.gz", ".jsonl.xz", ".jsonl.zst"])
def test_a_file_that_was_cut_short_is_never_read_as_other_text(tmp_path, suffix):
    texts = [f"{n} é" for n in range(5)]
    rows = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    saved = f"[{','.join(rows)}]" if suffix == ".json" else "\n".join(rows)
    whole = PACKERS[suffix.removeprefix(".jsonl").removeprefix(".json")](saved.encode())
    path = tmp_path / f"cut{suffix}"
    for size in range(6, len(whole)):
        path.write_bytes(whole[:size])
        try:
            found = read(path)
        except DistqError as error:
            assert str(path) in str(error)
        else:  # only between two lines can nothing show it
            assert suffix == ".jsonl" and found == texts[: len(found)]


@pytest.mark.parametrize("packed", ["", ".gz", ".zst"])
def test_parquet_is_read_past_its_first_row_group(tmp_path, packed):
    texts = [f"row {n}" for n in range(300)]
    out = io.BytesIO()
    table = pyarrow.table({"picture": [b"\0"] * 300, "Text": texts})
    pyarrow.parquet.write_table(table, out, row_group_size=100)
    path = tmp_path / f"rows.parquet{packed}"
    path.write_bytes(PACKERS[packed](out.getvalue()))
    assert read(path) == texts


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": a}', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"id": 1, "body": "a"}', r'line 1: no "text".*"body".*--text-field body'),
        ("a.jsonl", '{"text": {"a": 1}}', 'line 1: "text" is an object'),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: two fields"),
        ("a.jsonl", '{"messages": [{"who": "a"}]}', 'line 1: a message lacks "role"'),
        ("a.jsonl", '{"text": "a"}\n7', 'line 2: a record is "7"'),
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', "a.json, line 4: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the array does not end"),
        ("a.csv", "kind,body\ntext,first doc\ncode,x\n", 'line 1: no "text".*--text-field body'),
        ("a.csv", ",kind,body\n0,code,x\n1,text,y\n", "line 1: no .*If line 3 is the header"),
        ("a.csv", 'kind,body\ncode,"a\ntext\nb"\n', 'line 1: no "text"'),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "a.csv, line 4: 3 cells"),
        ("a.csv", "id,text\n1,one\nline two\n", "line 3: 1 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: a cell opens with a quote"),
        ("a.csv", "Title\nid;body\n1;a\n", 'line 2: no "text".*--text-field body'),
        ("a.csv", "text,Text\na,b\n", "line 1: two columns"),
        ("a.csv", "Text\n\nid,text\n1,a\n", "line 1 or line 3"),
        ("a.parquet", "not a table", "not readable as Parquet"),
    ],
)
def test_broken_files_name_the_line_and_the_cause(tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    with pytest.raises(DistqError, match=said):
        read(tmp_path / name)


def test_a_row_that_says_text_is_a_row_and_a_title_is_a_title(tmp_path):
    (path := tmp_path / "a.csv").write_text("kind,body\ntext,first doc\n")
    assert read(path, ",field=body") == ["first doc"]
    for title in ("Sales, March\n", "Export,2024-01-01\n", "Author,Jane\n\n", "Notes\n"):
        path.write_text(f"{title}id,text\n1,a\n")
        assert read(path) == ["a"]


def test_json_as_python_writes_it_and_a_name_that_promises_compression(tmp_path):
    rows = [{"text": "a", "score": float("nan"), "id": 2**70}]
    (path := tmp_path / "a.json.gz").write_text(json.dumps(rows))
    assert read(path) == ["a"]


def test_a_table_whose_quotes_are_text_needs_saying_so(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\tline\n1\t"Hi," she said\n')
    with pytest.raises(DistqError, match="quotes=off"):
        read(path, ",field=line")
    assert read(path, ",field=line,quotes=off") == ['"Hi," she said']


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("levels", [records.MOST_LEVELS + 1, 100_000])
def test_nesting_has_a_limit(tmp_path, name, levels):
    def nested(depth):
        (tmp_path / name).write_text(f'{{"text": "a", "b": {"[" * depth}{"]" * depth}}}')
        return read(tmp_path / name)

    assert nested(records.MOST_LEVELS) == ["a"]
    with pytest.raises(DistqError, match=r"line 1: .*over 64 levels"):
        nested(levels)


@pytest.mark.parametrize(
    ("name", "opening", "more"),
    [("a.jsonl", '\n{"text": "', "ab"), ("a.json", '[\n"', "ab"), ("a.csv", 'text\n"', "a\n")],
)
def test_a_record_over_the_limit_is_refused_before_its_end(
    tmp_path, monkeypatch, name, opening, more
):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 1000)
    monkeypatch.setattr(files, "_LONGEST_PIECE", 100)
    (tmp_path / name).write_bytes((opening + more * 50_000).encode() + b"\xff")
    with pytest.raises(DistqError, match=r"line 2: .*limit of 1,000 characters"):
        read(tmp_path / name)
