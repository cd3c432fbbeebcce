"""From a checkpoint and its source to what training needs: a plan, a student, text, a journal."""

from dataclasses import dataclass, replace

import mlx.core as mx

from distq.calibration.corpus import Reader, window_length
from distq.checkpoint.provenance import Provenance
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener
from distq.methods.affine import layer_bytes
from distq.parallel.pipeline import Pipeline
from distq.parallel.weights import SharedModel
from distq.plan import machines, training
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
from distq.training.subject import Subject
from distq.training.text import Text
from distq.training.trainer import Trainer

# After GPTQ a layer's errors cancel finely, which long steps would undo. Plain rounding has none.
_PACE_WITHOUT_GPTQ = 4


@dataclass(frozen=True)
class Models:
    found: Subject
    checkpoint: SharedModel
    source: SharedModel

    @staticmethod
    def of(found: Subject, settings: JobSettings, cluster: Cluster) -> "Models":
        given = settings.trust_remote_code, cluster, settings.spill_folder
        checkpoint, source = (SharedModel(one, *given) for one in (found.folder, found.source))
        source.keeps_blocks = True
        return Models(found, checkpoint, source)

    def planned(self, settings: JobSettings, report: Listener, is_fetched: bool) -> TrainingPlan:
        """is_fetched: fetch the weights first, and go by them and a measured window."""
        network, cluster, folder = (
            self.checkpoint.network,
            self.checkpoint.cluster,
            self.found.folder,
        )
        length = window_length(self.found.source, settings.sequence_length, DEFAULT_LENGTH)
        usual = Precision(folder.quantization["bits"], folder.quantization["group_size"])
        stored = layer_bytes(network.weight_count, usual, folder.declared_dtype)
        shape = training.Checkpoint(network, stored, usual.group_size, folder.declared_dtype)
        if is_fetched:
            dtypes, _ = self.checkpoint.fetch(), self.source.fetch()
            stored, peaks = cluster.lead(
                lambda: (
                    sum(array.nbytes for array in self.checkpoint.files.open().values()),
                    window.measure(network, length, True),
                )
            )
            shape = replace(shape, stored_bytes=stored, dtype=dtypes.main, window=peaks)
            mx.clear_cache()
        measured = machines.measure(settings, cluster)
        plan = cluster.lead(lambda: training.plan(shape, measured, settings.batch_size, length))
        for event in training.in_words(plan, len(measured)):
            report(event)
        for assumption in measured[0].assumed:
            report(Info(f"Assumed, not measured: {assumption}."))
        return plan

    def trained_names(self) -> tuple[frozenset[str], Dtypes, Dtypes]:
        """On rank 0. With the dtypes of the checkpoint, and of the source."""
        if self.found.record is None:
            subject.require_alike(self.checkpoint, self.source)
        names = subject.trained_names(self.checkpoint, self.source)
        if not names:
            raise DistqError(
                f"{self.found.folder.name} has no scales or norms that can be trained. Give a "
                "checkpoint in MLX's affine format."
            )
        return names, self.checkpoint.files.fetch(), self.source.files.fetch()


@dataclass(frozen=True)
class Training:
    """record: the output's, as this run began. pace: of a new course."""

    found: Subject
    record: Provenance
    settings: JobSettings
    workspace: Workspace
    trainer: Trainer
    text: Text
    journal: TrainingJournal
    pace: float
    report: Listener


def prepare(
    models: Models,
    trained: tuple[frozenset[str], Dtypes, Dtypes],
    plan: TrainingPlan,
    settings: JobSettings,
    workspace: Workspace,
    cluster: Cluster,
    report: Listener,
) -> Training:
    """The output holds a whole checkpoint from here on: at first a copy of the one given."""
    found, trusted, output = models.found, settings.trust_remote_code, workspace.output
    record, (names, dtypes, source_dtypes) = result.record_of(found), trained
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

    for model in (models.checkpoint, models.source):
        model.network.splits = plan.splits
        model.network.loads_float32 = plan.compute_dtype == "float32"
    cluster.shares, budget = (
        plan.shares,
        Budget(plan.ranks[cluster.rank].room, settings.spill_folder),
    )
    line, alone = Pipeline.of(cluster, plan.runs, budget), Cluster()
    student = Student.read(models.checkpoint.on(alone), line.own, names, budget, plan.experts_tuned)
    cluster.all_gather(None)  # no rank still reads the files that are about to be replaced
    if not is_begun:
        cluster.lead(lambda: result.write(found.folder, [], record, workspace, trusted))
    trainer = Trainer(models.source.on(alone), source_dtypes, student, dtypes, line, plan)
    has_gptq = record.report.get("recipe", {}).get("compensation")
    pace = 1 if has_gptq else _PACE_WITHOUT_GPTQ
    return Training(found, record, settings, workspace, trainer, text, journal, pace, report)
