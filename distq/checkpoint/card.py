"""The model card: README.md, with the front matter that the Hub reads. It names no local path."""

import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, RepoCard

import distq
from distq.checkpoint import places, writer
from distq.checkpoint.provenance import Provenance
from distq.events import amount
from distq.settings import Precision
from distq.sources.companions import is_licence
from distq.sources.folder import LOCAL, ModelFolder

FILE_NAME, PLOT = "README.md", "sizes.svg"
QUALITY, SIZES, CHECKS, COMMAND = "## Quality", "## Sizes", "## Behaviour", "## Command"
SIZE_HEADINGS = "files", "bits per weight", "mean KL", "same top token"
DRAFT_FACT = f"unquantized, beside this checkpoint, under its name with `{places.DRAFT_ENDING}`"
_FOLDER = "directory: FOLDER"
_HERE = "To try it, run this in its folder:"
_ROTATED = (
    "The weights are stored in a rotated basis. Adapters and draft heads that were trained on the "
    "source do not fit this checkpoint; train them on it instead."
)
_SCALED = (
    "AWQ's scales are folded into the weights. Adapters that were trained on the source do not fit "
    "this checkpoint; train them on it instead."
)
# A gate's terms bind derived models as the licence does.
_INHERITED = ("license", "language", "extra_gated_")


@dataclass(frozen=True)
class About:
    """command: the words that make the checkpoint again. width: its size, in words.

    shares: of the weights, by precision. verdict: None if too few tokens were scored for one.
    """

    command: list[str]
    width: str
    shares: dict[Precision, float]
    vision: bool
    caveats: list[str]
    verdict: str | None


def write(folder: Path, source: ModelFolder, made: Provenance, about: About) -> None:
    report, vision, name = made.report, about.vision, source.public_name.removeprefix(LOCAL)
    front: dict[str, Any] = _terms(source, folder) | {
        "library_name": "mlx",
        "pipeline_tag": "image-text-to-text" if vision else "text-generation",
        "tags": ["mlx", "distq"],
    }
    if source.revision:
        relation = "finetune" if made.adapter else "quantized"
        front |= {"base_model": name, "base_model_relation": relation}
    origin = _origin(source)
    if made.adapter:
        origin += f", with the adapter {code(Path(made.adapter).name)} merged in"
    recipe = report["recipe"] | {"rotation": made.basis is not None}
    stages = [key if on is True else f"{key} {on}" for key, on in recipe.items() if on]
    shares = sorted(about.shares.items(), key=lambda item: -item[1])
    facts = {
        "source": origin,
        "licence": _licence(front, folder),
        "size": amount(report["size_bytes"]),
        "bits per weight": f"{report['bits_per_weight']:.2f} in the language model",
        "weights": ", ".join(f"{share:.1%} at {precision}" for precision, share in shares),
        "unquantized weights": report["dtype"],
        "preset": f"{report['preset']} ({', '.join(stages) or 'round to nearest'})",
        "calibration": _text(report["calibration"]),
    }
    if source.config.get("vision_config"):
        facts["vision tower"] = "unquantized" if vision else "left out: this model takes no images"
    if made.has_draft:
        facts["multi-token prediction"] = DRAFT_FACT
    if source.loader == "mlx-vlm":
        facts["loader"] = "mlx-vlm; mlx-lm does not run this model"
    use = f"{source.loader.replace('-', '_')}.generate"
    use = "mlx_vlm.generate --image IMAGE" if vision else use
    fits = {f"{fit['memory_gb']} GB": f"{fit['context']:,}" for fit in report["fits"]}
    blocks = [
        f"---\n{CardData(**front).to_yaml()}\n---",
        f"# {code(name.rpartition('/')[2])}, {about.width}, for MLX",
        _HERE,
        f'    {use} --model . --prompt "Hello"',
        table([f"made with distq {distq.__version__}", ""], facts.items()),
        *about.caveats,
        *([_ROTATED] if made.basis else [_SCALED] if recipe["awq"] else []),
        "## Does it fit?",
        table(["a Mac's memory", "tokens of context"], fits.items())
        if fits
        else "It fits no one Mac.",
        "This is computed from the weights, the KV cache and the share that macOS gives the GPU.",
        "## Loaders",
        table(["to run it in", "use"], _loaders(source, about).items()),
        QUALITY,
        quality(made, about.verdict),
        COMMAND,
        "Local files go by their names alone."
        + " On a CPU, the same text gives the same bytes." * ("time" not in made.job),
        "    " + _printable(shlex.join(about.command)),
    ]
    (folder / FILE_NAME).write_text("\n\n".join(blocks) + "\n", "utf-8")


def write_for_draft(folder: Path, source: ModelFolder, is_drafter: bool) -> None:
    """is_drafter: it is in the layout that mlx-vlm loads."""
    front = _terms(source, folder)
    front.update(library_name="mlx", tags=["mlx", "distq", "mtp"])
    use = (
        "To draft tokens with it, give it to `mlx_vlm.generate` as `--draft-model`."
        if is_drafter
        else "The tensors have the source's names, and the config is the source's."
    )
    blocks = [
        f"---\n{CardData(**front).to_yaml()}\n---",
        "# A draft head, for MLX",
        f"These are the weights for multi-token prediction of {_origin(source)}, unquantized. They "
        f"go with the checkpoint that has this name without `{places.DRAFT_ENDING}`.",
        use,
        f"Licence: {_licence(front, folder)}.",
    ]
    (folder / FILE_NAME).write_text("\n\n".join(blocks) + "\n", "utf-8")


def quality(made: Provenance, verdict: str | None) -> str:
    measured = _measured(made.report, verdict)
    if before := made.training.get("kl_before"):
        measured["mean KL before training"] = f"{before:.4f}"
    if made.training.get("pass") == "kept":
        measured["rounded again"] = "from the source, with clipping and GPTQ"
    if tokens := made.training.get("tokens"):
        measured["trained on"] = f"{tokens:,} tokens, by distillation from the source"
    figures = table(["measured", ""], measured.items())
    if plain := made.report.get("baseline"):
        name = f"`mlx_lm.convert -q --q-bits {plain['bits']}`"
        rows = {"this checkpoint": made.report | made.report["quality"], name: plain}
        figures += "\n\n" + table(
            ["on the same text", *SIZE_HEADINGS],
            ((label, *size_cells(one)) for label, one in rows.items()),
        )
    return f"{figures}\n\n`distq verify` scores more text, and is the stricter measure."


def size_cells(one: dict[str, Any]) -> list[str]:
    """Under `SIZE_HEADINGS`. one: a report's figures, with those of its quality."""
    kl, top = (math.nan if one[key] is None else one[key] for key in ("kl", "top1_agreement"))
    return [amount(one["size_bytes"]), f"{one['bits_per_weight']:.2f}", f"{kl:.4f}", f"{top:.1%}"]


def checks(rows: list[tuple[str, str]], failures: list[str]) -> str:
    outcome = f"It failed {len(failures)} of them." if failures else "It passed them."
    return f"These checks compared it with its source. {outcome}\n\n{table(['check', ''], rows)}"


def set_section(folder: Path, heading: str, body: str) -> None:
    """In a finished checkpoint's card, whose other words may be the user's by now."""
    if not (file := folder / FILE_NAME).exists():
        return
    text, section = file.read_bytes().decode(errors="surrogateescape"), f"{heading}\n\n{body}\n\n"
    old = re.search(rf"(?ms)^{heading}\r?$.*?(?=^## |\Z)", text)
    if place := old or re.search(rf"(?m)^(?={COMMAND}\r?$)", text):
        text = text[: place.start()] + section + text[place.end() :]
    else:
        text += f"\n{section}"
    writer.rewrite(file, text.encode(errors="surrogateescape"))


def on_the_hub(text: str, repository: str) -> str:
    """A card as it reads in a repository, from which loaders fetch the model by name."""
    return (
        text.replace(_HERE, "To try it, run:", 1)
        .replace(" --model . ", f" --model {repository} ", 1)
        .replace(" --model .`", f" --model {repository}`")
        .replace(_FOLDER, f'id: "{repository}"')
    )


def _loaders(source: ModelFolder, about: About) -> dict[str, str]:
    found = {}
    if source.loader == "mlx-lm":
        found["mlx-lm"] = "`mlx_lm.chat --model .` or `mlx_lm.server --model .`"
    if about.vision or source.loader == "mlx-vlm":
        found["mlx-vlm"] = "`mlx_vlm.chat --model .` or `mlx_vlm.server --model .`"
    if source.loader == "mlx-lm":
        found["LM Studio"] = "put its folder in LM Studio's models folder, as `PUBLISHER/NAME`"
        found["MLX Swift, if it has this model type"] = f"`ModelConfiguration({_FOLDER})`"
    return found


def _measured(report: dict[str, Any], verdict: str | None) -> dict[str, str]:
    quality, replies = report["quality"], report["quality"].get("replies")
    same = replies and f"{replies['same']} of {replies['count']}"
    kept = replies and replies["right"] and f"{replies['still_right']} of {replies['right']}"
    routing = [block["routing"] for block in report["blocks"] if block.get("routing") is not None]
    return {
        "held-out text": _text(report["held_out"]),
        "mean KL from the source": f"{quality['kl']:.4f} nats",
        **{f"on {code(kind)}": f"{kl:.4f}" for kind, kl in quality["kl_by_text"].items()},
        "perplexity": f"{quality['perplexity']:.2f} (source: {quality['source_perplexity']:.2f})",
        "same top token": f"{quality['top1_agreement']:.1%}",
        **({"same experts": f"{sum(routing) / len(routing):.1%}"} if routing else {}),
        **({"replies as the source's": same} if same else {}),
        **({"right replies kept": kept} if kept else {}),
        "verdict": verdict or f"none: {quality['scored_tokens']:,} tokens are too few to tell",
    }


def _origin(source: ModelFolder) -> str:
    name = source.public_name.removeprefix(LOCAL)
    if source.revision:
        return f"[{code(name)}](https://huggingface.co/{name}/tree/{source.revision})"
    return f"a local model, {code(name)}"


def _terms(source: ModelFolder, folder: Path) -> dict[str, Any]:
    """What is inherited, less a link to a licence file that is not in the folder."""
    terms = inherited(source)
    link = str(terms.get("license_link", "https://"))
    if not (
        link.startswith(("https://", "http://")) or (folder / link.removeprefix("./")).is_file()
    ):
        del terms["license_link"]
    return terms


def inherited(source: ModelFolder) -> dict[str, Any]:
    """The part of the front matter of the source's card that binds a checkpoint too."""
    try:
        text = (source.path / "README.md").read_text("utf-8-sig", "replace").lstrip()
        front = RepoCard(text).data.to_dict() if text.startswith("---") else {}
    except Exception:  # a flaw in the source's card must not fail a finished job
        return {}  # ours then says that no licence was found
    return {key: value for key, value in front.items() if str(key).startswith(_INHERITED)}


def _licence(front: dict[str, Any], folder: Path) -> str:
    named = front.get("license_name") or front.get("license")
    files = sorted(filter(is_licence, (file.name for file in folder.iterdir())))
    if not named and not files:
        return "none was found in the source's files; check its terms before you share this"
    said = "the source's" + (f", {code(str(named))}" if named else "")
    return said + (f"; see {', '.join(map(code, files))}" if files else "")


def _text(identity: dict[str, Any] | None) -> str:
    if identity is None:
        return "none"
    name, digest = code(identity["name"]), identity["sha256"][:12]
    return f"{name}, {identity['tokens']:,} tokens (SHA-256 {digest})"


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def code(name: str) -> str:
    """Someone's name for a thing, as text in a Markdown table."""
    return "`" + _printable(name).replace("`", "'").replace("|", "\\|") + "`"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
