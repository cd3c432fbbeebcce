import json
import shlex
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from distq.checkpoint import card as cards
from distq.checkpoint import contract
from distq.checkpoint.provenance import read_provenance
from distq.errors import DistqError
from tests import tiny

FRONT = "---\nlicense: other\nlicense_name: tiny-1\nlanguage: [en]\ntags: [fp8]\n---\nSecret plans."
LEFTOVERS = ["train.py", "trainer_state.json", "train_config.json", "tokenizer_corpus.txt"]
LEFTOVERS += ["build_vocab.py", "word2vec.model", "prompt.jinja", "license_plates.txt"]
CODE = "from mlx_lm.models.llama import Model, ModelArgs\n"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "private" / "my|model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_folder_holds_a_card_and_nothing_private(quantize, distq, source, text_file, tmp_path):
    data = shutil.copy(text_file, source / "notes.txt")
    (source / "README.md").write_text(FRONT.replace("\n", "\r\n"), "utf-8-sig")
    for name in ("LICENSE.txt", "generation_config.json", *LEFTOVERS):
        (source / name).write_text("{}")
    edit(source / "train_config.json", model_file="train.py")
    edit(source / "generation_config.json", runs=[{"output_dir": str(source)}])
    edit(source / "config.json", _name_or_path="private/run", extra={"base": str(source)})
    edit(source / "tokenizer_config.json", name_or_path=str(source))
    out, report = quantize(source, "--data", data, "--bits", 5, "--no-correction")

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
    paths["--model=my|model"] = f"--model={source}"
    _, _, err = distq(*(paths.get(w, w) for w in command[1:]), "--mlx-path", out)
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
    (source / "modeling_own.py").write_text(
        "from .layers import X\nimport train\nopen('corpus.txt')"
    )
    for name in ("layers.py", "corpus.txt", "train.py"):
        (source / name).touch()
    auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    edit(source / "config.json", model_file="own.py", auto_map=auto_map)
    status, _, _ = distq(*tiny.job(source, source.parent / "out", text_file))
    assert (status, ran.exists()) == (1, False)

    out, _ = quantize(source, "--preset", "nearest", "--trust-remote-code")
    carried = {file.name for file in out.iterdir() if file.suffix in (".py", ".txt")}
    assert ran.exists() and carried == {"own.py", "modeling_own.py", "layers.py"}


def test_a_breach_of_the_contract_publishes_nothing(distq, llama, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "_TOKENIZER_FILES", ())
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), "--preset", "nearest")
    assert (status, "not put in place" in err) == (1, True)
    assert not (tmp_path / "out").exists()
    assert list((tmp_path / ".out.distq-work").glob("*.safetensors"))


def command_on(out):
    return shlex.split((out / "README.md").read_text().strip().splitlines()[-1])


@pytest.mark.bytewise
def test_texts_of_one_name_stay_apart_and_their_folders_stay_private(
    distq, llama, tmp_path, monkeypatch
):
    for folder, seed in (
        ("secret-a", 1),
        ("secret-b", 2),
        ("secret-c/deep", 3),
        ("secret-d/set", 4),
    ):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "train.txt").write_text(tiny.prose(4000, seed))
    sources = ["secret-a/train.txt", "secret-b/train.txt", "secret-c/*/*.txt"]
    data = [f"--data={tmp_path}/{name}" for name in sources] + [
        f"--data=hf:{tmp_path}/secret-d/set"
    ]
    job = ["quantize", "-m", llama, "--preset", "fast", "--num-samples", 32]
    status, _, err = distq(*job, "--sequence-length", 16, *data, "--mlx-path", tmp_path / "out")
    assert status == 0, err
    files = tiny.contents(tmp_path / "out")
    assert b"secret" not in b"".join(files.values())
    record = json.loads(files["distq.json"])
    assert "calibration_marks" not in record and len(record["report"]["quality"]["kl_by_text"]) == 4

    monkeypatch.chdir(elsewhere := tmp_path / "secret-c")
    for old, new in (("secret-a", "1"), ("secret-b", "2"), ("secret-d/set", "set")):
        (tmp_path / old).rename(elsewhere / new)
    command = [w.replace("**/", "deep/") for w in command_on(tmp_path / "out")]
    status, _, err = distq(*command[1:2], "-m", llama, *command[3:])
    assert status == 0, err
    assert (elsewhere / "mlx_model/model.safetensors").read_bytes() == files["model.safetensors"]


def test_the_command_names_the_text_that_the_model_wrote_for_want_of_a_network(
    distq, llama, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(llama.parent)
    job = ["quantize", "-m", llama, "--preset", "fast", "--num-samples", 4, "--sequence-length", 16]
    assert distq(*job, "--mlx-path", tmp_path / "out")[0] == 0
    assert "--data=self" in (command := command_on(tmp_path / "out"))
    assert distq(*command[1:], "--mlx-path", tmp_path / "again")[0] == 0
    first, again = (tiny.contents(tmp_path / name) for name in ("out", "again"))
    assert first["model.safetensors"] == again["model.safetensors"]


def test_a_full_disk_leaves_a_card_as_it_was(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting needs root on Linux")
    try:
        (tmp_path / "README.md").write_bytes(card := b"word " * 2000)
        with pytest.raises(DistqError, match="No space left"):
            cards.set_section(tmp_path, cards.SIZES, "a table")
        assert tiny.contents(tmp_path) == {"README.md": card}
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)


@pytest.mark.parametrize("name", ["generation_config.json", "LICENSE", "README.md", "weights"])
def test_a_finished_job_is_not_current_once_a_file_of_its_source_has_changed(
    quantize, distq, source, text_file, monkeypatch, name
):
    monkeypatch.setattr("distq.sources.identity._SAMPLE_BYTES", 8)
    monkeypatch.setattr("distq.sources.identity._SAMPLES", 1)
    out, _ = quantize(source, "--preset", "nearest")
    if name == "weights":
        file = source / (name := "model.safetensors")
        file.write_bytes(file.read_bytes()[:-2] + bytes(2))
    else:
        (source / name).write_text(FRONT if name == "README.md" else '{"eos_token_id": 7}')
    status, _, err = distq(*tiny.job(source, out, text_file), "--preset", "nearest")
    assert (status, f"the source's {name} has changed" in " ".join(err.split())) == (1, True)
