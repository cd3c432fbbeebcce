"""Which text a checkpoint was calibrated on, so that it is never scored on that."""

from collections.abc import Iterable

from distq.calibration import overlap
from distq.calibration.corpus import Reader
from distq.calibration.locating import data_identity
from distq.checkpoint.provenance import Provenance
from distq.events import Listener, Notice, ignore
from distq.settings.data import DataSettings
from distq.settings.quantize import held_out_of
from distq.sources.folder import ModelFolder


def of_all(
    records: Iterable[Provenance],
    data: DataSettings,
    folder: ModelFolder,
    trusted: bool,
    report: Listener,
) -> str:
    """The marks of every record's text: see `distq.calibration.overlap`.

    They are in the run log. Without it, the windows are drawn again if `data` is the job's own.
    """
    found = []
    for record in records:
        marks, text = record.calibration_marks, record.report.get("calibration")
        if text and not marks and data.sources and text["name"] != "self":
            if record.job.get("data") == data_identity(data):
                count, length = text["windows"], text["tokens"] // text["windows"]
                reader, seed = Reader(folder, trusted, ignore), record.report["seed"]
                marks = reader.for_calibration(
                    data, count, length, seed, held_out_of(count)
                ).marks()
            else:
                report(
                    Notice(
                        f"The checkpoint's run log is not beside it, so any of {text['name']} that "
                        "is in --data is scored too, though it was calibrated on."
                    )
                )
        found.append(marks)
    return overlap.joined(*found)
