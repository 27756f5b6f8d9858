"""The kinds of training. Each supplies the trainer with its corpora, its criterion and its batches."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sslkd.data.classes import ClassTable
from sslkd.data.ctc_units import CtcUnits
from sslkd.errors import UserError
from sslkd.features.provenance import find_mismatch
from sslkd.models.network import Network
from sslkd.training.criteria.base import Criterion
from sslkd.training.criteria.ctc import CtcCriterion
from sslkd.training.criteria.ctc_distill import DistillationCriterion
from sslkd.training.criteria.frame import FrameCriterion
from sslkd.training.criteria.mmi import MmiCriterion
from sslkd.training.criteria.reconstruction import ReconstructionCriterion
from sslkd.training.data.augment import Augmenter
from sslkd.training.data.batches import BatchSource
from sslkd.training.data.buckets import BucketSampler
from sslkd.training.data.corpus import Corpus
from sslkd.training.data.samplers import Sampler, create_sampler
from sslkd.training.data.streams import StreamSource
from sslkd.training.data.teacher_targets import TeacherTargets
from sslkd.training.data.transcripts import TranscriptCorpus
from sslkd.training.job import TrainingJob
from sslkd.training.options import TrainSettings

_STATISTICS_FRAMES, _STATISTICS_FRAMES_PER_CLASS, _CTC_STATISTICS_FRAMES = 30_000, 50, 15_000
ClassTables = Mapping[str, ClassTable | None]


class BatchRequest(NamedTuple):
    """What the batches of a run depend on, apart from its corpus."""

    settings: TrainSettings
    network: Network
    deviation: np.ndarray
    """[dimension], of the features."""
    epoch_count: float
    rank_count: int


class Task:
    """Frame labels or posteriors. The CTC tasks override what differs."""

    units: CtcUnits | None = None
    standardizes_feats = True

    def __init__(self, job: TrainingJob, class_tables: ClassTables) -> None:
        self.job = job
        self.corpus, self.dev = self._open_corpora(class_tables)
        if self.dev:
            _check_dev_features(self.dev, self.corpus)

    def _open_corpora(self, class_tables: ClassTables) -> tuple[Corpus, Corpus | None]:
        job = self.job
        corpus = Corpus(job.sources, class_tables, include_unlabelled=job.settings.reconstruction > 0)
        return corpus, Corpus(job.dev, {"the training data": corpus.classes}) if job.dev else None

    def count_statistics_frames(self) -> int:
        """Return the size of the sample from which the standardisation and the priors are estimated."""
        return max(_STATISTICS_FRAMES, _STATISTICS_FRAMES_PER_CLASS * len(self.corpus.classes))

    def list_fingerprints(self) -> list[str | None]:
        """Return digests that change when the data may have changed."""
        return [corpus.compute_fingerprint() if corpus else None for corpus in (self.corpus, self.dev)]

    def create_criterion(self, settings: TrainSettings, network: Network) -> Criterion:
        """Return the objective of `network`."""
        device = network.mean.device
        criterion = MmiCriterion(settings, self.corpus, device) if settings.mmi else FrameCriterion(settings)
        if settings.reconstruction:
            return ReconstructionCriterion(criterion, network, settings.reconstruction)
        return criterion

    def create_batches(self, request: BatchRequest) -> tuple[Sampler | StreamSource, BatchSource | StreamSource]:
        """Return the sampler, and the source that reads what it selects."""
        settings, network, sampler = request.settings, request.network, self._create_sampler(request)
        layout = self.corpus.feats.description.get("layout", {})
        augmenter = Augmenter(settings, layout, request.deviation, network, settings.seed)
        return sampler, BatchSource(self.corpus, sampler, augmenter, settings, settings.look_ahead, network.mean.device)

    def _create_sampler(self, request: BatchRequest) -> Sampler:
        return create_sampler(self.corpus, request.settings, request.rank_count, request.network.mean.is_cuda)


class CtcTask(Task):
    """Transcripts, in batches of whole utterances."""

    corpus: TranscriptCorpus

    def _open_corpora(self, class_tables: ClassTables) -> tuple[Corpus, Corpus | None]:
        job, units_directory = self.job, self.job.units or self.job.init
        assert units_directory
        self.units = units = CtcUnits.read(units_directory)
        class_tables = {**class_tables, str(units_directory): units.classes}
        dev = TranscriptCorpus(job.dev, units, class_tables) if job.dev else None
        return TranscriptCorpus(job.sources._replace(posteriors=None), units, class_tables, job.settings), dev

    def count_statistics_frames(self) -> int:
        return _CTC_STATISTICS_FRAMES

    def create_criterion(self, settings: TrainSettings, network: Network) -> Criterion:
        return CtcCriterion(network)

    def _create_sampler(self, request: BatchRequest) -> Sampler:
        on_gpu = request.network.mean.is_cuda
        return BucketSampler(self.corpus, request.settings, request.epoch_count, request.rank_count, on_gpu)


class StreamTask(CtcTask):
    """Transcripts and a teacher's tables, in streams, for a causal-conv model. That normalises raw features itself."""

    standardizes_feats = False

    def __init__(self, job: TrainingJob, class_tables: ClassTables) -> None:
        super().__init__(job, class_tables)
        self._teacher = TeacherTargets(job.sources, self.corpus, job.settings)

    def list_fingerprints(self) -> list[str | None]:
        return [*super().list_fingerprints(), *(table.compute_fingerprint() for table in self._teacher.tables)]

    def create_criterion(self, settings: TrainSettings, network: Network) -> Criterion:
        return DistillationCriterion(network, settings)

    def create_batches(self, request: BatchRequest) -> tuple[StreamSource, StreamSource]:
        device = request.network.mean.device
        streams = StreamSource(self.corpus, self._teacher, request.settings, request.rank_count, device)
        return streams, streams


def open_task(job: TrainingJob, class_tables: ClassTables) -> Task:
    """Open the corpora of `job`. `class_tables`, keyed by source, have to agree with each other and with them."""
    settings = job.settings
    task_class = StreamTask if settings.is_causal_conv else CtcTask if settings.criterion == "ctc" else Task
    return task_class(job, class_tables)


def _check_dev_features(dev: Corpus, corpus: Corpus) -> None:
    if dev.dimension != corpus.dimension:
        raise UserError(f"{dev.feats.name}: has {dev.dimension} columns, against {corpus.dimension} in training")
    if mismatch := find_mismatch(corpus.feats.description, dev.feats.description):
        name, expected, actual = mismatch
        raise UserError(f"{dev.feats.name}: {name} is {actual}, against {expected} in training; use the same options")
