"""The inputs and the output of one training run."""

from pathlib import Path
from typing import NamedTuple

from sslkd.data.classes import ClassTable
from sslkd.errors import UserError
from sslkd.training.data.corpus import Sources
from sslkd.training.options import TrainSettings


class TrainingJob(NamedTuple):
    role: str
    settings: TrainSettings
    sources: Sources
    output: Path
    dev: Sources | None
    class_tables: dict[str, ClassTable | None]
    """By source. They have to agree with each other and with the archives."""
    checkpoint_seconds: float
    init: Path | None
    units: Path | None = None
    """For CTC: a directory with its units. By default, `init`."""
    tensorboard: Path | None = None
    """A directory for TensorBoard's scalars."""

    def check_targets(self) -> None:
        """Raise UserError unless `sources` has the targets that the role and the criterion need, and no others."""
        sources = self.sources
        if self.settings.criterion == "ctc":
            if not (sources.text and (self.units or self.init)) or sources.ali:
                raise UserError("--criterion ctc trains on transcripts: give --units and --text, and no --ali")
            if (sources.posteriors or sources.states) and not self.settings.is_causal_conv:
                raise UserError("with --criterion ctc, --posteriors and --states require model=causal-conv")
        elif self.units or sources.text or sources.weights or sources.states:
            raise UserError("--units, --text, --weights and --states require --criterion ctc")
        elif self.role == "student" and not sources.posteriors:
            raise UserError("a student needs --posteriors, from dump-posteriors on its teacher")
        elif self.role != "student" and (sources.posteriors or not sources.ali):
            raise UserError(f"a {self.role} trains on labels alone: give --ali, and no --posteriors")
