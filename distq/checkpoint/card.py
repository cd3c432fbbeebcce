"""The model card: README.md, with the front matter that the Hub reads. It names no local path."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, RepoCard

from distq.checkpoint.provenance import Provenance
from distq.settings import QuantizeSettings, flag
from distq.sources.folder import LICENCE_FILES, LOCAL, ModelFolder

# A gate's terms bind derived models as the licence does.
_INHERITED = ("license", "language", "extra_gated_")


def write_card(
    folder: Path,
    source: ModelFolder,
    settings: QuantizeSettings,
    made: Provenance,
    vision: bool,
    caveat: str | None,
) -> None:
    inherited, report = _inherited(source), made.report
    front: dict[str, Any] = inherited | {
        "library_name": "mlx",
        "pipeline_tag": "image-text-to-text" if vision else "text-generation",
        "tags": ["mlx", "distq"],
    }
    name = source.public_name.removeprefix(LOCAL)
    origin = f"a local model, {_code(name)}"
    if source.revision:
        relation = "finetune" if source.adapter else "quantized"
        front |= {"base_model": name, "base_model_relation": relation}
        origin = f"[{_code(name)}](https://huggingface.co/{name}/tree/{source.revision})"
    if made.adapter:
        origin += f", with the adapter {_code(made.adapter.removeprefix(LOCAL))} merged in"
    precision, quality = report["precision"], report["quality"]
    stages = [key if on is True else f"{key} {on}" for key, on in report["recipe"].items() if on]
    facts = {
        "source": origin,
        "licence": _licence(inherited, folder),
        "size": f"{report['size_bytes'] / 1e6:,.1f} MB",
        "bits per weight": f"{report['bits_per_weight']:.2f} in the language model",
        "most layers": f"{precision['bits']} bits in groups of {precision['group_size']}",
        "unquantized weights": report["dtype"],
        "preset": f"{report['preset']} ({', '.join(stages) or 'round to nearest'})",
        "calibration": _text(report["calibration"]),
    }
    if source.config.get("vision_config"):
        facts["vision tower"] = "unquantized" if vision else "left out: this model takes no images"
    measured = {
        "held-out text": _text(report["held_out"]),
        "mean KL from the source": f"{quality['kl']:.4f} nats",
        "perplexity": f"{quality['perplexity']:.2f} (source: {quality['source_perplexity']:.2f})",
        "same top token": f"{quality['top1_agreement']:.1%}",
        "verdict": quality["verdict"],
    }
    use = "mlx_vlm.generate --image IMAGE" if vision else "mlx_lm.generate"
    blocks = [
        f"---\n{CardData(**front).to_yaml()}\n---",
        f"# {_code(name.rpartition('/')[2])}, quantized for MLX",
        f'```sh\n{use} --model THIS_MODEL --prompt "Hello"\n```',
        _table("made with distq", facts),
        *filter(None, [caveat]),
        "## Quality",
        _table("measured", measured),
        "The held-out text also chose between stages. `distq verify` scores text that did not."
        if report["calibration"]
        else "`distq verify` scores more text.",
        "## Command",
        "    " + _printable(_command(source, settings, made)),
    ]
    (folder / "README.md").write_text("\n\n".join(blocks) + "\n", "utf-8")


def _inherited(source: ModelFolder) -> dict[str, Any]:
    try:
        text = (source.path / "README.md").read_text("utf-8-sig", "replace").lstrip()
        front = RepoCard(text).data.to_dict() if text.startswith("---") else {}
    except Exception:  # a flaw in the source's card must not fail a finished job
        return {}  # ours then says that no licence was found
    return {key: value for key, value in front.items() if str(key).startswith(_INHERITED)}


def _licence(front: dict[str, Any], folder: Path) -> str:
    named = front.get("license_name") or front.get("license")
    files = sorted({file.name for pattern in LICENCE_FILES for file in folder.glob(pattern)})
    if not named and not files:
        return "none was found in the source's files; check its terms before you share this"
    said = "the source's" + (f", {_code(str(named))}" if named else "")
    return said + (f"; see {', '.join(map(_code, files))}" if files else "")


def _command(source: ModelFolder, settings: QuantizeSettings, made: Provenance) -> str:
    """The flags that shaped the result, with the last name of each path."""
    words = ["distq", "quantize", f"--model={source.public_name.removeprefix(LOCAL)}"]
    words += [f"--revision={source.revision}"] if source.revision else []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        shaped = (
            field.name in made.job
            or field.name in ("trust_remote_code", "allow_misreading")
            or not value
        )
        if field.name in ("model", "parallel") or value == field.default or not shaped:
            continue
        if isinstance(value, bool):
            words.append(flag(field.name if value else f"no_{field.name}"))
        else:
            items = value if isinstance(value, tuple) else (value,)
            words += [f"{flag(field.name)}={_last_name(str(item))}" for item in items]
    return shlex.join(words + ["--parallel=blocks"] * (made.job["parallel"] == "blocks"))


def _last_name(value: str) -> str:
    """A hub id, such as org/name, stays whole."""
    first, slash, _ = value.partition("/")
    is_path = slash and (first.startswith("~") or Path(first).is_dir())
    return Path(value).name if is_path else value


def _text(identity: dict[str, Any] | None) -> str:
    if identity is None:
        return "none"
    name, digest = _code(_last_name(identity["name"])), identity["sha256"][:12]
    return f"{name}, {identity['tokens']:,} tokens (SHA-256 {digest})"


def _table(title: str, rows: dict[str, str]) -> str:
    lines = [f"| {key} | {value} |" for key, value in rows.items()]
    return "\n".join([f"| {title} | |", "|---|---|", *lines])


def _code(name: str) -> str:
    """Someone's name for a thing, as text in a Markdown table."""
    return "`" + _printable(name).replace("`", "'").replace("|", "\\|") + "`"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
