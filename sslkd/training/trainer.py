"""The one trainer, for baselines, teachers and students."""

import logging
import math
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from sslkd import __version__
from sslkd.errors import UserError, prefix_errors
from sslkd.io.atomic import (
    check_output_directory,
    create_atomic_directory,
    get_staging_directory,
    remove_temporary_files,
)
from sslkd.io.fingerprint import fingerprint_path
from sslkd.io.progress import track_progress as progress_bar
from sslkd.io.scope import call_in_scope, get_scope
from sslkd.models.frontends.base import create_training_frontend, remove_encoder_path
from sslkd.models.frontends.states import StateFrontend
from sslkd.models.network import Network
from sslkd.models.storage import Model, list_model_files
from sslkd.runtime.hardware import check_local_ranks, configure_cpu, select_device, uses_bf16
from sslkd.runtime.ranks import Rank, start_ranks
from sslkd.training.checkpoint import Checkpoint
from sslkd.training.job import TrainingJob
from sslkd.training.optimizer import Optimizer
from sslkd.training.options import TrainSettings
from sslkd.training.scalars import WriteScalar, open_scalar_writer
from sslkd.training.schedule import compute_rate_and_momentum, scale_augmentation
from sslkd.training.tasks import BatchRequest, open_task
from sslkd.training.update import Updater

log = logging.getLogger(__name__)

_REPORT_COUNT = 4
# Updates between divergence checks and checkpoints, which synchronise with the GPU.
_CHECK_INTERVAL, _GRAPH_CHECK_INTERVAL = 25, 500
_DIVERGENCE_FACTOR = 20
# Indices into Updater.loss_sums.
_SINCE_CHECK, _SINCE_REPORT = range(2)


def train_model(job: TrainingJob, under_srun: bool = False) -> None:
    """Train, or resume training, and publish the model directory `job.output`."""
    job.check_targets()
    rank = Rank.from_launcher(get_staging_directory(job.output), under_srun)
    if rank.world_size == 1 and job.settings.ranks > 1:
        check_local_ranks(job.settings.device, job.settings.ranks)
        start_ranks(job.settings.ranks, partial(call_in_scope, get_scope(), _train_rank, job))
    else:
        _train_rank(job, rank)


def _train_rank(job: TrainingJob, rank: Rank) -> None:
    if rank.global_index:
        logging.getLogger("sslkd").setLevel(logging.ERROR)
    configure_cpu()
    trainer = _Trainer(job, rank)
    with rank.join_process_group(trainer.device):
        trainer.run_updates()
    if rank.global_index == 0:
        trainer.publish_model()


def _create_optimizer(settings: TrainSettings, network: Network, bf16: bool) -> Optimizer:
    parameters: list[torch.Tensor] = []
    pretrained: list[torch.Tensor] = []
    matrices: list[torch.Tensor] = []
    for name, parameter in network.named_parameters():
        is_matrix = settings.optimizer == "muon" and name.startswith("bodies.") and parameter.ndim == 2
        if parameter.requires_grad:
            (pretrained if name.startswith("top_layers.") else matrices if is_matrix else parameters).append(parameter)
    return Optimizer(parameters, settings, pretrained, matrices, bf16)


class _Trainer:
    def __init__(self, job: TrainingJob, rank: Rank) -> None:
        self.job, self.rank, self.settings = job, rank, job.settings
        settings = job.settings
        self.device = select_device(settings.device, rank.local_index, settings.precision)
        self.bf16 = uses_bf16(settings.precision, self.device)
        initial_model = Model.read(job.init) if job.init else None
        if initial_model and initial_model.topology != settings.criterion:
            raise UserError(f"{job.init}: was trained with --criterion {initial_model.topology}; specify the same")
        initial_classes = {str(job.init): initial_model.classes if initial_model else None}
        self.task = task = open_task(job, job.class_tables | initial_classes)
        self.corpus = corpus = task.corpus
        self.settings = settings = replace(settings, subsampling=settings.resolve_subsampling(corpus.timing.shift))

        sample_spans = corpus.sample_spans(task.count_statistics_frames())
        sample = corpus.read_spans(sample_spans)
        if settings.match_priors:
            corpus.match_priors(sample)
        self.sample = np.split(sample.feats, np.cumsum([span.frame_count for span in sample_spans[:-1]], dtype=int))
        deviation = sample.feats.std(axis=0, dtype=np.float64)
        deviation = np.where(deviation > 1e-6, deviation, 1).astype(np.float32)
        archive_directory = Path(next(iter(corpus.feats.archive_paths), "")).parent
        self.frontend = create_training_frontend(corpus.feats.description, archive_directory)
        self.network = self._create_network(sample.feats.mean(axis=0, dtype=np.float64), deviation, initial_model)
        self.criterion = task.create_criterion(settings, self.network)
        optimizer = _create_optimizer(settings, self.network, self.bf16)
        self.updater = Updater(self.network, self.criterion, optimizer, rank, self.bf16)

        self.epoch_count = settings.count_epochs(corpus.frame_count)
        scaled = scale_augmentation(settings, self.epoch_count)
        request = BatchRequest(scaled, self.network, deviation, self.epoch_count, rank.world_size)
        self.sampler, self.source = task.create_batches(request)
        self.update_count = max(1, math.ceil(self.epoch_count * self.sampler.updates_per_epoch - 1e-9))
        is_capturable = self.sampler.has_static_shapes and self.network.capturable and self.criterion.capturable
        self.use_graph = settings.cuda_graphs and self.device.type == "cuda" and is_capturable

        self.weights = self.network.state_dict()
        keep_best = settings.keep_best and self.task.dev
        self.best_weights = {name: tensor.clone() for name, tensor in self.weights.items() if keep_best}
        check_output_directory(job.output, list_model_files(self.frontend, self.task.units))
        self.staging = get_staging_directory(job.output)
        self.checkpoint = self._create_checkpoint(optimizer)
        self.progress = self.checkpoint.restore_state()

    def _create_network(self, mean: np.ndarray, deviation: np.ndarray, initial_model: Model | None) -> Network:
        torch.manual_seed(self.settings.seed)
        network = Network(self.settings, self.corpus.dimension, len(self.corpus.classes), self.frontend)
        if self.task.standardizes_feats:
            network.mean.copy_(torch.from_numpy(mean))
            network.scale.copy_(torch.from_numpy(1 / deviation))
        if initial_model:
            with prefix_errors(self.job.init):
                network.initialize_weights(initial_model, self.settings)
        elif network.top_layers and isinstance(self.frontend, StateFrontend):
            self.frontend.load_pretrained_weights(network.top_layers)
        return network.to(self.device)

    def _create_checkpoint(self, optimizer: Optimizer) -> Checkpoint:
        job = self.job
        custom_sources = [path.read_bytes() for path in job.settings.list_custom_source_files()]
        initial_weights = job.init and fingerprint_path(job.init / "weights.npz")
        data = self.task.list_fingerprints()
        identity = repr((__version__, custom_sources, initial_weights, job.role, job.settings, data))
        best_weights = {f"best.{name}": tensor for name, tensor in self.best_weights.items()}
        tensors = self.weights | optimizer.state | best_weights | {"losses": self.updater.loss_sums}
        return Checkpoint(self.staging / "checkpoint.npz", identity, tensors)

    def run_updates(self) -> None:
        """Run the remaining updates, with divergence checks, reports and checkpoints between them."""
        progress, updates_per_epoch = self.progress, self.sampler.updates_per_epoch
        self._log_plan()
        report_interval = math.ceil(updates_per_epoch if self.best_weights else self.update_count / _REPORT_COUNT)
        check_interval = _GRAPH_CHECK_INTERVAL if self.use_graph else _CHECK_INTERVAL
        schedule = partial(
            compute_rate_and_momentum,
            self.settings,
            update_count=self.update_count,
            updates_per_epoch=updates_per_epoch,
        )
        remaining = range(progress.update, self.update_count)
        updates = self.updater.run_updates(self.source, remaining, schedule, self.use_graph)
        total_frames = round(self.update_count / updates_per_epoch * self.corpus.frame_count)
        start_time = save_time = time.monotonic()
        start_frames, checked_update = progress.frames, progress.update
        bar = progress_bar(self.job.role, total_frames, "frames", progress.frames, not self.rank.global_index)
        scalars = open_scalar_writer(None if self.rank.global_index else self.job.tensorboard, progress.update)
        with scalars as write_scalar, bar as advance, closing(updates):  # type: ignore[type-var]
            for update in updates:
                frame_count = self.sampler.count_frames(update)
                progress.update, progress.frames = update + 1, progress.frames + frame_count
                advance(frame_count)
                is_report = progress.update % report_interval == 0 or progress.update == self.update_count
                if is_report or progress.update % check_interval == 0 or update == 0:
                    loss = self._pop_mean_loss(_SINCE_CHECK, progress.update - checked_update)
                    self._check_divergence(loss)
                    checked_update = progress.update
                    write_scalar("loss", loss, progress.update)
                    write_scalar("learning_rate", schedule(update)[0], progress.update)
                    if is_report:
                        self._report_progress(write_scalar)
                    if self.rank.global_index == 0 and time.monotonic() - save_time >= self.job.checkpoint_seconds:
                        self.checkpoint.save_state(progress)
                        save_time = time.monotonic()
        self._log_speed(progress.frames - start_frames, time.monotonic() - start_time)

    def _convert_to_hours(self, frame_count: int) -> float:
        return frame_count * self.corpus.timing.shift / 3600

    def _log_plan(self) -> None:
        modes = {
            "bf16": self.bf16,
            "CUDA graph": self.use_graph,
            f"{self.rank.world_size} ranks": self.rank.world_size > 1,
        }
        hardware = ", ".join([self.device.type, *(name for name, is_enabled in modes.items() if is_enabled)])
        hours = self._convert_to_hours(self.corpus.frame_count)
        log.info(
            "%.3g passes over %.3g hours, in %d updates (%s)", self.epoch_count, hours, self.update_count, hardware
        )

    def _log_speed(self, frame_count: int, seconds: float) -> None:
        idle_fraction = self.source.uploader.measure_idle_seconds() / seconds
        suffix = f"; {idle_fraction:.1%} of the time waiting for data" if self.device.type == "cuda" else ""
        hours = self._convert_to_hours(self.progress.frames)
        log.info("trained on %.3g hours, at %.0f frames/s%s", hours, frame_count / seconds, suffix)

    def _pop_mean_loss(self, accumulator: int, update_count: int) -> float:
        loss = self.updater.loss_sums[accumulator].item() / update_count
        self.updater.loss_sums[accumulator] = 0
        return loss

    def _check_divergence(self, loss: float) -> None:
        progress = self.progress
        if progress.first_loss is None:
            progress.first_loss = loss
        max_loss = _DIVERGENCE_FACTOR * max(progress.first_loss, math.log(len(self.corpus.classes) + 1))
        is_finite = torch.stack([tensor.isfinite().all() for tensor in self.weights.values()]).all()
        if not (is_finite and loss <= max_loss):
            hint = f"; the last good checkpoint is {self.checkpoint.path}" if self.checkpoint.path.exists() else ""
            raise UserError(
                f"training diverged by update {progress.update} (loss {loss:.3g}); lower the learning rate{hint}"
            )

    def _report_progress(self, write_scalar: WriteScalar) -> None:
        progress = self.progress
        update_count = progress.update - (progress.history[-1]["update"] if progress.history else 0)
        entry = {"update": progress.update, "loss": round(self._pop_mean_loss(_SINCE_REPORT, update_count), 5)}
        suffix = ""
        if self.task.dev and self.rank.global_index == 0:
            accuracy = entry["dev_accuracy"] = self.criterion.compute_dev_accuracy(self.network.eval(), self.task.dev)
            self.network.train()
            write_scalar("dev_accuracy", accuracy, progress.update)
            suffix = f", dev accuracy {accuracy:.2f}%"
            if self.best_weights and all(accuracy > earlier["dev_accuracy"] for earlier in progress.history):
                progress.best_update = progress.update
                for name, tensor in self.best_weights.items():
                    tensor.copy_(self.weights[name])
        progress.history.append(entry)
        log.info("update %d of %d: loss %.4f%s", progress.update, self.update_count, entry["loss"], suffix)

    def publish_model(self) -> None:
        """Write the model directory, and remove the checkpoint."""
        progress = self.progress
        if self.best_weights:
            log.info("keeping the weights of update %d, the best on dev", progress.best_update)
            self.network.load_state_dict(self.best_weights)
        training = {
            "frames": progress.frames,
            "data_frames": self.corpus.frame_count,
            "kept_update": progress.best_update or progress.update,
            "history": progress.history,
        }
        weights = {name: tensor.cpu().numpy() for name, tensor in self.weights.items()}
        priors = self.criterion.estimate_priors(self.network.eval(), self.sample)
        features = remove_encoder_path(self.corpus.feats.description)
        model = Model(
            self.job.role,
            self.settings,
            self.corpus.classes,
            weights,
            priors,
            features,
            training,
            self.frontend,
            self.task.units,
        )
        with create_atomic_directory(self.job.output) as staging:
            model.write(staging)
        self.checkpoint.path.unlink(missing_ok=True)
        remove_temporary_files(self.staging)
        with suppress(OSError):  # it is absent, or holds the user's files
            self.staging.rmdir()
