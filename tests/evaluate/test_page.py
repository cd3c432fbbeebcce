import json
import re
from html.parser import HTMLParser

import pytest

from distq.evaluate import page as pages
from distq.evaluate.wording import printable
from tests import tiny

MARKUP = "<img src=x onerror=\"f('&amp;')\">[red]{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def titles(self, kind=None):
        return [
            a["title"] for _, a in self.elements if "title" in a and kind in (None, a.get("class"))
        ]


def test_the_page_points_at_the_damaged_block(verify, sound, altered, tmp_path):
    damaged = altered(sound, "model.layers.2.mlp.down_proj.weight", lambda codes: codes[::-1])
    _, report, _ = verify(
        damaged, "--max-kl", 0.05, "--max-tokens", 4, "--report", tmp_path / "page.html"
    )
    page = Page(tmp_path / "page.html")
    assert "Block 2 stands out" in page.text and report["failures"][0] in page.text
    assert {title.partition(":")[0] for title in page.titles("bar marked")} == {"block 2"}
    assert "block 1, mlp.up_proj: 8 bits, in groups of 64" in page.titles()
    assert "block 2, mlp.up_proj: 6 bits, in groups of 64" in page.titles()
    assert page.titles("kept") == [f"block {index}, nearest" for index in range(4)]
    assert any(title.startswith("KL 0.1 to 0.3") for title in page.titles("bar"))
    assert len(page.titles("worst")) == len(report["passages"]) == 5
    for name in ("generation", "source_generation"):
        answer = report[name]["answers"][0]["text"]
        assert answer and printable(answer) in page.text
    links = [a[name] for _, a in page.elements for name in ("href", "src") if name in a]
    assert links == ["#checkpoint-1"]


@pytest.mark.parametrize("copies", [1, 2])
def test_markup_stays_text(distq, sound, altered, tmp_path, copies):
    model = altered(sound, "lm_head.scales", lambda scales: 1.1 * scales, f"model{MARKUP}\nVerdict")
    data = tmp_path / f"data{MARKUP}.txt"
    data.write_text("<hr>\x1b[5m " * 200)
    flags = ["--data", data, "--num-samples", 2, "--sequence-length", 40, "--max-tokens", 2]
    flags += ["--prompt", f"prompt{MARKUP}\x1b[2J", "--report", tmp_path / "page.html"]
    status, out, err = distq("verify", *[model] * copies, *flags)
    page = Page(tmp_path / "page.html")
    assert status == 0, out + err
    for shown in (out, page.text):
        assert f"model{MARKUP}" in shown and f"data{MARKUP}" in shown
        assert f"prompt{MARKUP}\\x1b[2J" in shown
    assert "<hr>\\x1b[5m" in page.text
    assert "\x1b" not in out + err + page.text
    assert not {"img", "hr", "script"} & {tag for tag, _ in page.elements}
    assert out.count("\nVerdict") == (copies == 1)


def test_quantize_writes_a_page_of_its_stages(quantize, llama, tmp_path):
    _, report = quantize(llama, "--report", tmp_path / "out" / "page.html", "--max-tokens", 4)
    page = Page(tmp_path / "out" / "page.html")
    assert page.titles("kept") == [f"block {b['index']}, {b['kept']}" for b in report["blocks"]]
    assert all(f"{loss:.2e}" in page.text for loss in report["blocks"][1]["losses"].values())
    assert "block 1, mlp.up_proj: 4 bits, in groups of 64" in page.titles()
    assert f"{report['quality']['kl']:.4f}" in page.text


def test_only_an_earlier_report_is_replaced(distq, verify, llama, text_file, tmp_path):
    (tmp_path / "mine.html").write_text("<p>Mine</p>")
    (tmp_path / "folder.html").mkdir()
    for name in ("mine.html", "folder.html", "mine.html/page.html", "x" * 300 + ".html"):
        flags = ("--report", tmp_path / name)
        job = tiny.job(llama, tmp_path / "out", text_file)
        for status, _, said in (verify(llama, *flags), distq(*job, *flags)):
            assert (status, "Choose another --report" in said) == (1, True)
    assert tiny.contents(tmp_path) == {"mine.html": b"<p>Mine</p>"}
    for prompt in ("first", "second"):
        flags = ("--prompt", prompt, "--max-tokens", 1)
        assert verify(llama, "--report", tmp_path / "page.html", *flags)[0] == 0
        assert prompt in Page(tmp_path / "page.html").text


def test_a_page_that_cannot_be_written_does_not_cost_the_figures(
    verify, sound, tmp_path, monkeypatch
):
    (tmp_path / "late.html").mkdir()
    monkeypatch.setattr(pages, "check_destination", lambda name: None)
    status, report, said = verify(sound, "--report", tmp_path / "late.html")
    assert (status, "Cannot write" in said, report["quality"]["kl"] > 0) == (1, True, True)
    assert not tiny.contents(tmp_path)


def test_the_page_answers_as_generate_does_and_says_what_it_rests_on(
    distq, verify, sound, llama, tmp_path
):
    asked = ["--prompt", "dame kilo", "--max-tokens", 24]
    _, report, said = verify(sound, "--source", llama, "--report", tmp_path / "p.html", *asked)
    compared = json.loads(distq("generate", "-m", sound, "--compare", llama, "--json", *asked)[1])
    for trial, answer in (("generation", compared), ("source_generation", compared["source"])):
        assert report[trial]["answers"][0]["text"].strip(" \ufffd") == answer["text"].strip(
            " \ufffd"
        )
        assert report[trial]["dtype"] == answer["dtype"]
    assert report["source_size_bytes"] == (llama / "model.safetensors").stat().st_size
    page = (tmp_path / "p.html").read_text()
    for fact in (
        f"in {compared['dtype']}",
        "(a folder, ",
        "good up to 0.15",
        "--data asked for it",
    ):
        assert fact in page
    assert re.search(r"\d{4}-\d\d-\d\d \(UTC\)", page) and "too few" in page and "too few" in said
