"""Score checkpoints against their source, one block at a time, with windows shared over ranks."""

import functools

from distq.backend import kernels
from distq.calibration.corpus import Corpus
from distq.checkpoint.contract import violations
from distq.cluster import Cluster
from distq.errors import UsageError
from distq.evaluate import gates, page
from distq.evaluate.answers import Examiner
from distq.evaluate.parts import worst_part
from distq.evaluate.passages import Passage, most_changed
from distq.evaluate.quality import summarize
from distq.evaluate.report import VerifyReport
from distq.evaluate.subjects import find_subjects
from distq.evaluate.text import read_scoring_text
from distq.evaluate.walk import Measured, Walk
from distq.events import Listener, Notice
from distq.models.folder import ModelFolder
from distq.models.loading import load_tokenizer
from distq.models.shared import SharedModel
from distq.settings import VerifySettings

__all__ = ["VerifyReport", "compare", "verify"]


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
    trusted = settings.trust_remote_code
    cluster.lead(lambda: page.check_destination(settings.report))
    subjects = cluster.lead(lambda: find_subjects(settings, report))
    first, reference = subjects.checkpoints[0].folder, subjects.reference
    examiner = cluster.lead(lambda: Examiner.prepare(settings, first, trusted))
    models = [SharedModel(subject.folder, trusted, cluster) for subject in subjects.checkpoints]
    source = None if subjects.source is None else SharedModel(subjects.source, trusted, cluster)
    for model in models:
        model.fetch()
    corpus = cluster.lead(
        lambda: read_scoring_text(settings, first, reference, subjects.marks, report)
    )
    if source is not None:
        source.fetch()
    elif corpus.name == "self":
        report(Notice(f"{first.name} wrote the text itself, which flatters it. Give --data FILE."))

    # The walk ends, and frees its streams, before any model is loaded whole.
    measured = list(Walk(source, corpus.windows, cluster, report).through(models))
    for_page = source is not None and settings.report is not None
    original = cluster.lead(lambda: examiner.ask(reference, report)) if for_page else None
    reports = []
    for subject, found in zip(subjects.checkpoints, measured, strict=True):
        quality = summarize(found.scores)
        trial = cluster.lead(functools.partial(examiner.ask, subject.folder, report))
        passages = functools.partial(_passages, found, corpus, reference, trusted)
        reports.append(
            VerifyReport(
                checkpoint=subject.name,
                source=None if source is None else reference.name,
                size_bytes=found.storage.size_bytes,
                bits_per_weight=found.storage.bits_per_weight,
                text=corpus.identity(),
                quality=quality,
                failures=gates.failures(settings, quality, source is not None, trial),
                problems=cluster.lead(functools.partial(violations, subject.folder.path)),
                worst_part=worst_part(found.parts),
                parts=found.parts,
                blocks=subject.blocks,
                layers=found.storage.layers,
                passages=cluster.lead(passages) if for_page else [],
                generation=trial,
                source_generation=original,
            )
        )
    return reports


def _passages(found: Measured, corpus: Corpus, folder: ModelFolder, trusted: bool) -> list[Passage]:
    return most_changed(found.scores, corpus.windows, load_tokenizer(folder, trusted))
