import json
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

from distq.checkpoint import contract
from distq.checkpoint.provenance import read_provenance
from tests import tiny

FRONT = "---\nlicense: other\nlicense_name: tiny-1\nlanguage: [en]\ntags: [fp8]\n---\nSecret plans."
CODE = "from mlx_lm.models.llama import Model, ModelArgs\n"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "private" / "my|model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_folder_holds_a_card_and_nothing_private(quantize, distq, source, text_file, tmp_path):
    data = shutil.copy(text_file, source / "notes.txt")
    (source / "README.md").write_text(FRONT.replace("\n", "\r\n"), "utf-8-sig")
    for name in ("LICENSE.txt", "generation_config.json", "train.py", "trainer_state.json"):
        (source / name).write_text("{}")
    edit(source / "config.json", _name_or_path=str(source))
    edit(source / "tokenizer_config.json", name_or_path=str(source))
    out, report = quantize(source, "--data", data, "--bits", 5, "--no-awq")

    files = tiny.contents(out)
    assert files.keys() == {
        *("README.md", "LICENSE.txt", "distq.json", "config.json", "generation_config.json"),
        *("model.safetensors", "model.safetensors.index.json"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    for private in (tmp_path.name, "private", "Secret", text_file.read_text()[:40]):
        assert private.encode() not in b"".join(files.values())
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {
        "license": "other",
        "license_name": "tiny-1",
        "language": ["en"],
        "library_name": "mlx",
        "pipeline_tag": "text-generation",
        "tags": ["mlx", "distq"],
    }
    assert f"{report['quality']['kl']:.4f}" in card.text and "`my\\|model`" in card.text

    command = shlex.split(card.text.strip().splitlines()[-1])
    assert command[2] == "--model=my|model" and "--data=notes.txt" in command
    paths = {"--data=text.txt": f"--data={text_file}", "--data=notes.txt": f"--data={data}"}
    _, _, err = distq(*(paths.get(w, w) for w in command[1:]), "-m", source, "--mlx-path", out)
    assert "already holds the result of this job" in " ".join(err.split())


def test_a_local_source_is_found_through_the_run_log(quantize, distq, source, tmp_path):
    out, _ = quantize(source, "--preset", "nearest")
    out = out.rename(tmp_path / "renamed")
    assert read_provenance(out).source == str(source)

    (tmp_path / "out.distq.jsonl").unlink()
    status, _, err = distq("verify", out)
    assert (status, "my|model" in err, "--source" in err) == (1, True, True)

    document = json.loads((out / "distq.json").read_text())
    del document["adapter"]
    first_version = document | {"format_version": 1, "source": str(source)}
    (out / "distq.json").write_text(json.dumps(first_version))
    assert (read_provenance(out).source, read_provenance(out).adapter) == (str(source), None)


def test_custom_code_runs_only_if_trusted_and_goes_along(quantize, distq, source, text_file):
    ran = source.parent / "ran"
    (source / "own.py").write_text(CODE + f"open({str(ran)!r}, 'w').close()\n")
    (source / "modeling_own.py").write_text("from .layers import X\nopen('table.txt')")
    for name in ("layers.py", "table.txt", "train.py"):
        (source / name).touch()
    auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    edit(source / "config.json", model_file="own.py", auto_map=auto_map)
    status, _, _ = distq(*tiny.job(source, source.parent / "out", text_file))
    assert (status, ran.exists()) == (1, False)

    out, _ = quantize(source, "--preset", "nearest", "--trust-remote-code")
    carried = {file.name for file in out.iterdir() if file.suffix in (".py", ".txt")}
    assert ran.exists() and carried == {"own.py", "modeling_own.py", "layers.py", "table.txt"}


def test_a_breach_of_the_contract_publishes_nothing(distq, llama, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "_TOKENIZER_FILES", ())
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), "--preset", "nearest")
    assert (status, "not put in place" in err) == (1, True)
    assert not (tmp_path / "out").exists()
    assert list((tmp_path / ".out.distq-work").glob("*.safetensors"))
