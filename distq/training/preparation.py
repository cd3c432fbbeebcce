"""From a checkpoint and its source to what training needs: a plan, a student, text, a journal."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from distq.backend import device, kernels
from distq.calibration.corpus import Reader, window_length
from distq.checkpoint import places
from distq.checkpoint.provenance import Provenance
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener
from distq.methods.affine import layer_bytes
from distq.parallel.pipeline import Pipeline
from distq.parallel.weights import SharedModel
from distq.plan import disks, machines, training
from distq.plan.training import TrainingPlan
from distq.run.workspace import Workspace
from distq.settings import Precision
from distq.settings.job import JobSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.sources.weights import Dtypes
from distq.tracing import window
from distq.tracing.spill import Budget
from distq.training import result, subject
from distq.training.journal import TrainingJournal
from distq.training.student import Student
from distq.training.subject import Contents, Subject
from distq.training.text import Text
from distq.training.trainer import Trainer

# After GPTQ a layer's errors cancel finely, which long steps would undo. At 2 bits there is more to
# gain beside that, and plain rounding has nothing to undo.
_PACE_AT_TWO_BITS, _PACE_WITHOUT_GPTQ = 1.5, 4
T = TypeVar("T")


@dataclass(frozen=True)
class Models:
    found: Subject
    checkpoint: SharedModel
    source: SharedModel

    @staticmethod
    @kernels.own_traces()
    def of(
        found: Subject, settings: JobSettings, cluster: Cluster, source: SharedModel | None = None
    ) -> "Models":
        """source: as an earlier stage has left it, so that no rank is sent it twice."""
        given = settings.trust_remote_code, cluster, settings.spill_folder
        checkpoint = SharedModel(found.folder, *given)
        return Models(found, checkpoint, source or SharedModel(found.source, *given))

    def planned(
        self, settings: JobSettings, output: Path, report: Listener, is_fetched: bool
    ) -> TrainingPlan:
        """is_fetched: fetch the weights first, and go by them and a measured window."""
        cluster, shape = self.checkpoint.cluster, self._estimated()
        length = window_length(self.found.source, settings.sequence_length, DEFAULT_LENGTH)
        written = functools.partial(self._written, output, exact=settings.time is None)
        if is_fetched:
            cluster.lead(lambda: disks.require_space(disks.by_volume(written(shape))))
            shape = self._measured(shape, length)
        measured = machines.measure(settings, cluster, self.source.is_local)
        given = shape, self.source, measured, settings.batch_size, length
        plan = cluster.lead(lambda: training.plan(*given))
        spilled = [(measured[one.rank].spills_to, one.disk_bytes) for one in plan.ranks]
        needs = []
        if not settings.plan_for:
            needs = disks.by_volume(cluster.lead(lambda: written(shape)) + spilled)
        for event in (*training.in_words(plan, len(measured)), *disks.in_words(needs)):
            report(event)
        for assumption in measured[0].assumed:
            report(Info(f"Assumed, not measured: {assumption}."))
        cluster.lead(lambda: disks.require_space(needs))
        return plan

    def _estimated(self) -> training.Checkpoint:
        """From the config alone."""
        network, folder = self.checkpoint.network, self.found.folder
        usual = Precision(folder.quantization["bits"], folder.quantization["group_size"])
        stored = layer_bytes(network.weight_count, usual, folder.declared_dtype)
        return training.Checkpoint(network, stored, usual.group_size, folder.declared_dtype)

    def _measured(self, shape: training.Checkpoint, length: int) -> training.Checkpoint:
        dtypes, _ = self.checkpoint.fetch(), self.source.fetch()
        stored, peaks = self.checkpoint.cluster.lead(
            lambda: (
                sum(array.nbytes for array in self.checkpoint.files.open().values()),
                window.measure(shape.network, length, True),
            )
        )
        return replace(shape, stored_bytes=stored, dtype=dtypes.main, window=peaks)

    def _written(self, output: Path, shape: training.Checkpoint, exact: bool) -> list[disks.Use]:
        """By rank 0: the journal, the output, and what it has yet to download."""
        size = shape.journal_bytes(exact)
        size += shape.stored_bytes * (self.found.folder.path.resolve() != output)
        journal = disks.in_journal(places.training_folder(output), size)
        return [journal, disks.to_download(self.found.source)]

    def contents(self) -> Contents:
        """On rank 0."""
        if self.found.record is None:
            subject.require_alike(self.checkpoint, self.source)
        if not (found := subject.contents_of(self.checkpoint, self.source)).trained:
            raise DistqError(
                f"{self.found.folder.name} has no scales or norms that can be trained. Give a "
                "checkpoint in MLX's affine format."
            )
        return found

    def record(self, contents: Contents) -> Provenance:
        """On rank 0."""
        may_round = self.found.record is None and bool(contents.replaced)
        may_round = may_round and subject.has_the_sources_basis(self.checkpoint, self.source)
        return result.record_of(self.found, may_round)


@dataclass(frozen=True)
class Training:
    """record: the output's, as this run began."""

    models: Models
    contents: Contents
    source_dtypes: Dtypes
    plan: TrainingPlan
    record: Provenance
    settings: JobSettings
    workspace: Workspace
    text: Text
    journal: TrainingJournal
    report: Listener

    @property
    def found(self) -> Subject:
        return self.models.found

    @property
    def pace(self) -> float:
        """Of a new course."""
        if not result.has_gptq(self.record):
            return _PACE_WITHOUT_GPTQ
        return _PACE_AT_TWO_BITS if self.found.folder.quantization["bits"] == 2 else 1

    def with_trainer(self, work: Callable[["Training", Trainer], T]) -> T:
        """Do some work on the ranks that have the memory. It gets the job as they see it."""

        def on_those_that_fit(cluster: Cluster) -> T:
            cluster = cluster if cluster.size > 1 else Cluster()
            job = replace(self, journal=replace(self.journal, cluster=cluster))
            return work(job, self._trainer(cluster))

        ranks = [one.rank for one in self.plan.ranks]
        return self.journal.cluster.within(ranks, on_those_that_fit)

    def _trainer(self, cluster: Cluster) -> Trainer:
        models, plan, contents = self.models, self.plan, self.contents
        for model in (models.checkpoint, models.source):
            model.network.splits = plan.splits
            model.network.loads_float32 = plan.compute_dtype == "float32"
        cluster.shares = plan.shares
        budget = Budget(plan.ranks[cluster.rank].room, self.settings.spill_folder)
        line = Pipeline.of(cluster, plan.runs, budget)
        # Each rank reads its own parts of the checkpoint, and all of the source in every round.
        checkpoint, source = models.checkpoint.on(Cluster()), models.source.on(cluster)
        source.keeps_blocks = True
        student = Student.read(checkpoint, line.own, contents.trained, budget, plan.experts_tuned)
        return Trainer(source, self.source_dtypes, student, contents.dtypes, line, plan)


@kernels.own_traces()
def prepare(
    models: Models, settings: JobSettings, workspace: Workspace, report: Listener
) -> Training:
    """The output holds a whole checkpoint from here on: at first a copy of the one given."""
    device.give_back_memory()  # or the plan would count what a pass has left behind
    found, cluster = models.found, models.checkpoint.cluster
    plan = models.planned(settings, workspace.output, report, is_fetched=True)
    contents, source_dtypes = cluster.lead(lambda: (models.contents(), models.source.files.fetch()))
    trusted, output = settings.trust_remote_code, workspace.output
    record = cluster.lead(lambda: models.record(contents))
    is_begun = found.folder.path.resolve() == output and bool(found.record)
    is_begun &= record.training == (found.record or record).training
    journal = TrainingJournal.of(output, found.origin, settings, cluster, report, is_begun)
    reader = Reader(found.source, trusted, report) if cluster.rank == 0 else None
    text = Text(reader, settings, plan.length, settings.seed, found.marks, report)
    if (held_out := journal.text("held-out")) is None:
        corpus = cluster.lead(text.held_out)
        held_out = journal.keep_text("held-out", corpus, corpus.marks())
    if journal.text("second-kind") is None:
        corpus = cluster.lead(lambda: text.second_kind(held_out[0]))
        journal.keep_text("second-kind", corpus, corpus.marks())
    if not is_begun:
        cluster.lead(lambda: result.write(found.folder, [], record, workspace, trusted))
    return Training(
        models, contents, source_dtypes, plan, record, settings, workspace, text, journal, report
    )
