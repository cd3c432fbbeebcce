"""The model card: README.md, with the front matter that the Hub reads. It names no local path."""

import dataclasses
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, RepoCard

import distq
from distq.checkpoint.provenance import Provenance
from distq.events import amount
from distq.settings import Precision, QuantizeSettings, flag
from distq.sources.drafts import DRAFT_FILE
from distq.sources.folder import LICENCE_FILES, LOCAL, ModelFolder

FILE_NAME, COMMAND = "README.md", "## Command"
_HERE = "To try it, run this in its folder:"
_ROTATED = (
    "The weights are stored in a rotated basis. Adapters and draft heads that were trained on the "
    "source do not work with this checkpoint; train them on it instead."
)
# A gate's terms bind derived models as the licence does.
_INHERITED = ("license", "language", "extra_gated_")


@dataclass(frozen=True)
class About:
    """shaping: the settings that the command must repeat.

    shares: of the weights, by precision. verdict: None if too few tokens were scored for one.
    """

    settings: QuantizeSettings
    shaping: tuple[str, ...]
    shares: dict[Precision, float]
    vision: bool
    caveat: str | None
    verdict: str | None


def write(folder: Path, source: ModelFolder, made: Provenance, about: About) -> None:
    inherited, report, vision = _inherited(source), made.report, about.vision
    front: dict[str, Any] = inherited | {
        "library_name": "mlx",
        "pipeline_tag": "image-text-to-text" if vision else "text-generation",
        "tags": ["mlx", "distq"],
    }
    name = source.public_name.removeprefix(LOCAL)
    origin = f"a local model, {code(name)}"
    if source.revision:
        relation = "finetune" if source.adapter else "quantized"
        front |= {"base_model": name, "base_model_relation": relation}
        origin = f"[{code(name)}](https://huggingface.co/{name}/tree/{source.revision})"
    if made.adapter:
        origin += f", with the adapter {code(made.adapter.removeprefix(LOCAL))} merged in"
    recipe = report["recipe"] | {"rotation": made.basis is not None}
    stages = [key if on is True else f"{key} {on}" for key, on in recipe.items() if on]
    shares = sorted(about.shares.items(), key=lambda item: -item[1])
    facts = {
        "source": origin,
        "licence": _licence(inherited, folder),
        "size": amount(report["size_bytes"]),
        "bits per weight": f"{report['bits_per_weight']:.2f} in the language model",
        "weights": ", ".join(f"{share:.1%} at {precision}" for precision, share in shares),
        "unquantized weights": report["dtype"],
        "preset": f"{report['preset']} ({', '.join(stages) or 'round to nearest'})",
        "calibration": _text(report["calibration"]),
    }
    if source.config.get("vision_config"):
        facts["vision tower"] = "unquantized" if vision else "left out: this model takes no images"
    if (folder / DRAFT_FILE).exists():
        facts["multi-token prediction"] = f"unquantized, in `{DRAFT_FILE}`"
    use = "mlx_vlm.generate --image IMAGE" if vision else "mlx_lm.generate"
    fits = {f"{fit['memory_gb']} GB": f"{fit['context']:,}" for fit in report["fits"]}
    blocks = [
        f"---\n{CardData(**front).to_yaml()}\n---",
        f"# {code(name.rpartition('/')[2])}, {_width(report, about.settings)}, for MLX",
        _HERE,
        f'    {use} --model . --prompt "Hello"',
        table([f"made with distq {distq.__version__}", ""], facts.items()),
        *filter(None, [about.caveat, _ROTATED if made.basis else None]),
        "## Does it fit?",
        table(["a Mac's memory", "tokens of context"], fits.items())
        if fits
        else "It fits no one Mac.",
        "This is computed from the weights, the KV cache and the share that macOS gives the GPU.",
        "## Quality",
        table(["measured", ""], _measured(report, about.verdict).items()),
        "The held-out text also chose between stages. `distq verify` scores text that did not."
        if report["calibration"]
        else "`distq verify` scores more text.",
        COMMAND,
        "    " + _printable(_command(source, about, made)),
    ]
    (folder / FILE_NAME).write_text("\n\n".join(blocks) + "\n", "utf-8")


def on_the_hub(text: str, repository: str) -> str:
    """A card as it reads in a repository, from which loaders fetch the model by name."""
    return text.replace(_HERE, "To try it, run:", 1).replace(
        " --model . ", f" --model {repository} ", 1
    )


def _width(report: dict[str, Any], settings: QuantizeSettings) -> str:
    if settings.target_bytes(1) is not None:
        return f"{report['bits_per_weight']:.2f} bits a weight"
    precision = Precision(**report["precision"])
    return f"{precision.bits}-bit" if precision.mode == "affine" else precision.mode.upper()


def _measured(report: dict[str, Any], verdict: str | None) -> dict[str, str]:
    quality = report["quality"]
    routing = [block["routing"] for block in report["blocks"] if block["routing"] is not None]
    return {
        "held-out text": _text(report["held_out"]),
        "mean KL from the source": f"{quality['kl']:.4f} nats",
        **{
            f"on {code(_last_name(kind))}": f"{kl:.4f}"
            for kind, kl in quality["kl_by_text"].items()
        },
        "perplexity": f"{quality['perplexity']:.2f} (source: {quality['source_perplexity']:.2f})",
        "same top token": f"{quality['top1_agreement']:.1%}",
        **({"same experts": f"{sum(routing) / len(routing):.1%}"} if routing else {}),
        "verdict": verdict or f"none: {quality['scored_tokens']:,} tokens are too few to tell",
    }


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
    said = "the source's" + (f", {code(str(named))}" if named else "")
    return said + (f"; see {', '.join(map(code, files))}" if files else "")


def _command(source: ModelFolder, about: About, made: Provenance) -> str:
    """The flags that shaped the result, with the last name of each path."""
    words = ["distq", "quantize", f"--model={source.public_name.removeprefix(LOCAL)}"]
    words += [f"--revision={source.revision}"] if source.revision else []
    for field in dataclasses.fields(about.settings):
        value = getattr(about.settings, field.name)
        if value == field.default or field.name not in about.shaping:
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
    name, digest = code(_last_name(identity["name"])), identity["sha256"][:12]
    return f"{name}, {identity['tokens']:,} tokens (SHA-256 {digest})"


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def code(name: str) -> str:
    """Someone's name for a thing, as text in a Markdown table."""
    return "`" + _printable(name).replace("`", "'").replace("|", "\\|") + "`"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
