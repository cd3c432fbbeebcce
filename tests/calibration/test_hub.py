"""Hub datasets and WikiText, through the real `datasets` library on local files."""

import json
import re
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from distq.calibration import hub, sampling, wikitext
from distq.errors import DistqError
from distq.settings import VerifySettings
from tests import tiny


@pytest.fixture
def dataset(jsonl, tmp_path):
    """Lay out {config: {split: texts}} as a dataset's repository is."""

    def make(configs):
        card = "---\nconfigs:\n"
        for config, splits in configs.items():
            card += f"- config_name: {config}\n  data_files:\n"
            for split, texts in splits.items():
                jsonl(f"hub/{config}/{split}.jsonl", [{"text": text} for text in texts])
                card += f"  - {{split: {split}, path: {config}/{split}.jsonl}}\n"
        (tmp_path / "hub/README.md").write_text(card + "---\n")
        return str(tmp_path / "hub")

    return make


def test_config_and_split_choose_the_rows(reader, dataset, tmp_path):
    rows = {letter: [f"{letter} " * 30] * 9 for letter in "xyz"}
    name = "hf:" + dataset({"a": {"train": rows["x"], "test": rows["y"]}, "b": {"odd": rows["z"]}})
    for corpus, letter in (
        (reader.for_calibration(f"{name},config=a", 2, 32, 0), "x"),
        (reader.for_calibration(f"{name},config=a,split=test", 2, 32, 0), "y"),
        (reader.for_scoring(f"{name},config=a", 2, 32, 0, ""), "y"),
        (reader.for_calibration(f"{name},config=b", 2, 32, 0), "z"),
    ):
        assert set("".join(reader.texts(corpus))) & set("xyz") == {letter}
    assert "hub (a, train): 64 tokens" in reader.said
    assert not list(hub.library().config.HF_DATASETS_CACHE.rglob("*.arrow"))
    for options, said in (
        ("", r"\['a', 'b'\].*config=NAME"),
        (",config=a,split=dev", "one of: train, test"),
        (",config=a,field=body", 'no "body" field'),
    ):
        with pytest.raises(DistqError, match=said):
            reader.for_calibration(name + options, 2, 32, 0)


def test_a_large_dataset_is_streamed_in_part_from_all_over(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_ROOM", 0)
    (tmp_path / "hub").mkdir()
    for file in range(2):
        texts = [f"#{5000 * file + n}#" + " ." * 20 for n in range(5000)]
        path = tmp_path / f"hub/train-{file}.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=500)
    corpus = reader.for_calibration(f"hf:{tmp_path / 'hub'}", 40, 32, 0)
    drawn = [int(n) for n in re.findall(r"#(\d+)#", "".join(reader.texts(corpus)))]
    assert np.histogram(drawn, 4, (0, 10_000))[0].min() >= 3
    streamed = re.search(r"comes from ([\d,]+) characters", reader.said)[1]
    assert int(streamed.replace(",", "")) < 100_000  # of 470,000


@pytest.mark.parametrize("name", ["owner/name,config=en", "hf:name", "wikitext"])
def test_a_named_dataset_out_of_reach_is_not_replaced(distq, llama, tmp_path, name):
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", name))
    assert (
        status == 1 and "cannot be reached" in err and "--data self, or --data with a file" in err
    )


def test_a_hub_that_never_answers_is_not_waited_for(reader, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(hub, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: over.wait())
    with pytest.raises(DistqError, match=r"no answer.*--data self"):
        reader.for_calibration("owner/name", 2, 32, 0)
    over.set()


def test_the_default_data_falls_back_and_says_so(distq, llama, tmp_path):
    job = (a for a in tiny.job(llama, tmp_path / "out", "x") if a not in ("--data", "x"))
    status, out, err = distq(*job, "--json")
    assert (status, "datasets cannot be reached" in err) == (0, True)
    assert json.loads(out)["calibration"]["name"] == "self"


def test_wikitext_calibrates_on_train_and_is_scored_as_in_the_papers(reader, dataset, monkeypatch):
    lines = tiny.prose(900, seed=1).splitlines(keepends=True)
    folder = dataset({wikitext.CONFIG: {"train": ["zzz " * 50] * 20, "test": lines}})
    monkeypatch.setattr(wikitext, "DATASET", folder)
    assert set(reader.texts(reader.for_calibration("wikitext", 2, 32, 0))[0][3:]) <= set("z \n")

    tokens = reader.tokenizer.encode("\n\n".join(lines))
    papers = [tokens[i * 32 : (i + 1) * 32] for i in range(len(tokens) // 32)]
    assert len(papers) > 32
    assert reader.for_scoring("wikitext", None, 32, 0, "").windows.tolist() == papers
    assert reader.for_scoring("wikitext", 2, 32, 0, "").windows.tolist() == [papers[0], papers[-1]]
    assert "do not compare" in reader.said
    assert reader.for_scoring(None, None, 16, 0, "").windows.shape == (32, 17)


def test_the_default_length_is_the_papers_for_wikitext_and_fits_the_context(
    listening, make_model, llama, monkeypatch
):
    monkeypatch.setattr(listening, "for_scoring", lambda _, data, count, length, *rest: length)

    def length(model, **flags):
        return listening(model).for_verify(VerifySettings(checkpoint="any", **flags), "")

    roomy = make_model(max_position_embeddings=4096)
    assert (length(roomy, data="wikitext"), length(roomy)) == (2048, 512)
    assert length(llama, data="wikitext") == 128
    with pytest.raises(DistqError, match="at most 128"):
        length(llama, sequence_length=2048)
