"""Score checkpoints against their source, one block at a time, with windows shared over ranks."""

import functools

from distq.backend import device, kernels
from distq.calibration.corpus import Corpus, Reader
from distq.cluster import Cluster
from distq.errors import UsageError
from distq.evaluate import gguf, memory, page
from distq.evaluate.passages import most_changed
from distq.evaluate.quality import summarize
from distq.evaluate.replies import Difference, differences
from distq.evaluate.report import Findings, VerifyReport
from distq.evaluate.review import Reviewer, require_room_to_answer
from distq.evaluate.scores import Scores
from distq.evaluate.subjects import find_subjects
from distq.evaluate.walk import Walk
from distq.events import Listener, Notice
from distq.parallel.weights import SharedModel
from distq.settings import VerifySettings
from distq.sources.tokenizer import Tokenizer, load_tokenizer


def verify(settings: VerifySettings, cluster: Cluster, report: Listener) -> VerifyReport:
    """One checkpoint's report, also written as a page if the settings ask for one."""
    if settings.others:
        raise UsageError("verify() takes one checkpoint. Call it once for each.")
    reports = compare(settings, cluster, report)
    cluster.lead(lambda: page.write(settings.report, reports, report))
    return reports[0]


@kernels.own_traces()
def compare(settings: VerifySettings, cluster: Cluster, report: Listener) -> list[VerifyReport]:
    """A report for each checkpoint, all on the same text. Writing the page is the caller's."""
    with device.limited(settings.memory_of(cluster.rank, cluster.size)):
        return _compare(settings, cluster, report)


def _compare(settings: VerifySettings, cluster: Cluster, report: Listener) -> list[VerifyReport]:
    trusted = settings.trust_remote_code
    subjects = cluster.lead(lambda: find_subjects(settings, report))
    reference = subjects.reference
    first = subjects.checkpoints[0].folder if subjects.checkpoints else reference
    reviewer = cluster.lead(lambda: Reviewer.prepare(settings, first, trusted, asks=True))
    if settings.needs_answers:
        cluster.lead(lambda: require_room_to_answer(reference))
    models = [SharedModel(subject.folder, trusted, cluster) for subject in subjects.checkpoints]
    source = None if subjects.source is None else SharedModel(subjects.source, trusted, cluster)
    for model in models:
        model.fetch()
    corpus = cluster.lead(
        lambda: Reader(reference, trusted, report).for_verify(settings, subjects.marks)
    )
    if source is not None:
        source.fetch()
    elif corpus.name == "self":
        report(Notice(f"{first.name} wrote the text itself, which flatters it. Give --data FILE."))

    # The walk ends, and frees its streams, before any model is loaded whole.
    budget = memory.fit([*filter(None, [source]), *models], corpus.windows.shape[1], cluster)
    bases = [subject.basis for subject in subjects.checkpoints]
    walk = Walk(source, corpus.windows, cluster, report, budget)
    measured = list(walk.through(models, bases))
    of_ggufs = {name: walk.scores_of_gguf(name) for name in settings.ggufs}
    del walk
    reviewer = cluster.lead(lambda: reviewer.beside(subjects.source, report))
    window = cluster.lead(
        lambda: reviewer.long_window(
            settings, settings.seed, subjects.marks, corpus.windows, report
        )
    )
    why = _why(settings, corpus.name, bool(subjects.marks))
    shows_passages = source and settings.report and cluster.rank == 0
    tokenizer, reports = load_tokenizer(reference, trusted) if shows_passages else None, []
    for subject, model, found in zip(subjects.checkpoints, models, measured, strict=True):
        findings = Findings(
            checkpoint=subject.name,
            source=None if source is None else reference.name,
            size_bytes=found.storage.size_bytes,
            bits_per_weight=found.storage.bits_per_weight,
            dtype=model.fetch().main,
            text=corpus.identity(),
            why_this_text=why,
            quality=summarize(found.scores, corpus.kinds, corpus.turns),
            blocks=subject.blocks,
            layers=found.storage.layers,
            parts=found.parts,
            passages=most_changed(found.scores, corpus.windows, tokenizer) if tokenizer else [],
            replies=_differences(found.scores, corpus, tokenizer),
        )
        reports.append(
            cluster.lead(
                functools.partial(reviewer.review, findings, subject.folder, window, report)
            )
        )
    for name, scores in of_ggufs.items():
        assert source is not None
        size = cluster.lead(functools.partial(gguf.size_bytes, name))
        findings = Findings(
            checkpoint=name,
            source=reference.name,
            size_bytes=size,
            bits_per_weight=8 * size / source.network.weight_count,
            dtype="gguf",
            text=corpus.identity(),
            why_this_text=why,
            quality=summarize(scores, corpus.kinds, corpus.turns),
            blocks=[],
            layers=[],
            passages=most_changed(scores, corpus.windows, tokenizer) if tokenizer else [],
            replies=_differences(scores, corpus, tokenizer),
        )
        reports.append(
            cluster.lead(functools.partial(reviewer.review, findings, None, None, report))
        )
    return sorted(reports, key=lambda one: settings.names.index(one.checkpoint))


def _differences(scores: Scores, corpus: Corpus, tokenizer: Tokenizer | None) -> list[Difference]:
    return differences(scores, corpus.turns, tokenizer) if tokenizer and corpus.turns else []


def _why(settings: VerifySettings, name: str, knows_calibration: bool) -> str:
    if settings.follows_the_papers:
        return "--data asked for it. It is cut as the papers cut it."
    why = "--data asked for it." if settings.data else "It is the default, as no --data was given."
    if name == "self":
        return why if settings.data else "No --data was given, and WikiText could not be reached."
    if knows_calibration:
        return f"{why} Text that the checkpoint was calibrated on is left out."
    return f"{why} No calibration text is known, to keep clear of."
