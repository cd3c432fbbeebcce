"""The plan, in words."""

from collections import Counter
from collections.abc import Iterator

from distq.backend import device
from distq.checkpoint import swift
from distq.events import Info, Listener, Notice, amount
from distq.plan import disks, macs, training
from distq.plan.forecast import Forecast
from distq.plan.precisions import Precisions
from distq.plan.sharing import Sharing
from distq.plan.work import Work
from distq.settings import QuantizeSettings
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel


def announce(
    settings: QuantizeSettings,
    source: TracedModel,
    precisions: Precisions,
    work: Work,
    chosen: Sharing,
    plan: Forecast,
    report: Listener,
) -> None:
    network, length = source.network, work.length
    ranks = len(plan.ranks)
    width = f"the size of {settings.bits} bits" if precisions.choices else f"{settings.bits} bits"
    width = "mixed precision" if settings.has_target else width
    width = width if settings.mode == "affine" else settings.mode
    report(
        Info(
            f"Quantizing {settings.model} ({network.depth} blocks) to {width} "
            f"with preset {settings.preset} on {ranks} rank{'s' * (ranks > 1)}."
        )
    )
    if work.train:
        widest = max((one.inputs for block in work.blocks for one in block), default=work.state)
        each = f"{work.train * length / widest:.3g} for each input of the widest layer"
        report(Info(f"Windows: {work.train} of {length} tokens, which is {each}."))
    for event in in_words(plan, chosen, work):
        report(event)
    if (
        not plan.assumed
        and (asked := device.memory_per_rank()) > (free := device.free_per_rank()) * 1.1
    ):
        report(Notice(f"Rank 0 may use {amount(asked)}, but only {amount(free)} is free for it."))
    report_new_remarks(source.folder, report)
    if raised := precisions.raised:
        added = sum(raised.values())
        report(
            Notice(
                f"mlx-lm's model asks for more bits in some layers, which adds {amount(added)}, or "
                f"{8 * added / network.weight_count:.2f} bits a weight. To lift that, pass "
                f"{' '.join(raised)}, or let --target-bits choose."
            )
        )
    if settings.rotation and not work.may_rotate:
        report(Notice("--rotation needs an untied head, and at most 4 bits, so it is left out."))
    if work.recipe.awq:
        report(Info("AWQ's scales change the basis, so the source's adapters will not fit."))
    if precisions.kept:
        count = len(precisions.kept)
        report(Info(f"{count} layers keep the source's own values. --no-keep-mxfp4 rounds them."))
    if source.folder.loader == "mlx-vlm":
        report(Info("Loader: mlx-vlm. mlx-lm does not run this model."))
    if settings.mode == "nvfp4" and not work.recipe.awq:
        report(Info("nvfp4's small scales underflow. --awq lifts them, and loses less."))
    if obstacle := swift.obstacle(source.folder, plan.layers):
        report(Notice(obstacle))
    alike: dict[tuple[str, str], list[str]] = {}
    for path, note in precisions.notes.items():
        alike.setdefault((network.local_name(path), note), []).append(path)
    for (name, note), paths in alike.items():
        which = paths[0] if len(paths) == 1 else f"{name} in {len(paths)} blocks"
        report(Notice(f"{which}: {note}."))


def report_new_remarks(folder: ModelFolder, report: Listener) -> None:
    while folder.remarks:
        report(Notice(folder.remarks.pop(0)))


def in_words(plan: Forecast, chosen: Sharing, work: Work) -> Iterator[Info | Notice]:
    counts = sorted(Counter(plan.layers.values()).items())
    layers = ", ".join(f"{n} at {p}" for p, n in counts)
    yield Info(f"Layers{' (an estimate)' * plan.layers_estimated}: {layers}.")
    yield Info(f"Output: {amount(plan.size_bytes)}, {plan.bits_per_weight:.2f} bits a weight.")
    cache = f"The cache takes {amount(plan.cache_bytes)} at {plan.context:,} tokens"
    yield Info(f"Fits: {macs.in_words(plan.fits)}. {cache}.")
    layout = chosen.layout
    for number, rank in enumerate(plan.ranks):
        who, limit = f"Rank {number} on {rank.host}", amount(rank.max_memory_bytes)
        if not rank.share:
            why = f"{limit} of memory is too little"
            if number in chosen.slowing:
                why = "it would not make the job quicker. --shares makes every rank work"
            yield Notice(f"{who} sits this job out: {why}.")
            continue
        part = f", {rank.share / sum(layout.shares):.0%} of the work" * (len(plan.ranks) > 1)
        if layout.by_blocks:
            run = layout.runs(work.depth).get(layout.ranks.index(number))
            part = f", blocks {run.start} to {run[-1]}" if run else ", no blocks"
        yield Info(f"{who}: {amount(rank.peak_bytes)} of memory at most, of {limit}{part}.")
    if plan.training:
        yield from training.in_words(plan.training, len(plan.ranks))
    yield from disks.in_words(plan.disks)
    if chosen.reason and (len(layout.ranks) > 1 or layout.cuts):
        turn = "at once" if layout.by_blocks else "in turn"
        mode = f"blocks, {plan.blocks_at_once} runs {turn}" if layout.cuts else "data"
        yield Info(f"Parallel: {mode}; {chosen.reason}.")
    if plan.sent_bytes:
        yield Info(f"Traffic: about {amount(plan.sent_bytes)} from rank 0.")
    yield Info(
        f"Time: about {duration(plan.seconds)} from the start, not counting downloads or sampling."
    )
    for assumption in plan.assumed:
        yield Info(f"Assumed, not measured: {assumption}.")


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{seconds / 60:.1f} min"
