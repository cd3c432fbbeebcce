"""Judge a finished job by its gates, and write its page. The output is kept either way."""

from dataclasses import dataclass

from distq.cluster import Cluster
from distq.evaluate import gates, page
from distq.evaluate.answers import Examiner
from distq.evaluate.report import VerifyReport
from distq.evaluate.storage import Storage
from distq.events import Listener
from distq.generate.trial import Trial
from distq.models.folder import locate, locate_source
from distq.models.shared import SharedModel
from distq.settings import QuantizeSettings
from distq.stages.report import QuantizeReport


@dataclass(frozen=True)
class Review:
    """generation: None unless a check was asked for, since it loads the whole checkpoint."""

    failures: list[str]
    generation: Trial | None


@dataclass(frozen=True)
class Reviewer:
    """Made before the job, so that a wrong path or prompt does not wait for its end.

    Rank 0 alone uses its methods.
    """

    settings: QuantizeSettings
    examiner: Examiner | None

    @staticmethod
    def prepare(settings: QuantizeSettings) -> "Reviewer":
        page.check_destination(settings.report)
        if not settings.asks_for_checks:
            return Reviewer(settings, None)
        source = locate_source(settings)
        return Reviewer(settings, Examiner.prepare(settings, source, settings.trust_remote_code))

    def review(self, made: QuantizeReport, report: Listener) -> Review:
        trial = None
        if self.examiner is not None:
            trial = self.examiner.ask(locate(self.settings.mlx_path), report)
        return Review(gates.failures(self.settings, made.quality, True, trial or Trial([])), trial)

    def write_page(self, made: QuantizeReport, review: Review, report: Listener) -> None:
        settings = self.settings
        if settings.report is None:
            return
        assert self.examiner is not None and review.generation is not None
        checkpoint = SharedModel(locate(settings.mlx_path), settings.trust_remote_code, Cluster())
        storage = Storage(checkpoint, Cluster())
        for part in (None, *range(checkpoint.network.depth)):
            storage.count(checkpoint.read(part))
        described = VerifyReport(
            checkpoint=settings.mlx_path,
            source=settings.model,
            size_bytes=made.size_bytes,
            bits_per_weight=made.bits_per_weight,
            text=made.held_out,
            quality=made.quality,
            failures=review.failures,
            problems=[],  # a job that breaks the contract publishes nothing
            worst_part=None,
            parts=[],
            blocks=made.blocks,
            layers=storage.layers,
            passages=[],
            generation=review.generation,
            source_generation=self.examiner.ask(locate_source(settings), report),
        )
        page.write(settings.report, [described], report, held_out=True)
