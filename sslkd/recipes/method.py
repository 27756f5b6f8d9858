"""The base class of the method planners, with the steps that they share: training, dumping and scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name

from sslkd.config import format_flags
from sslkd.data.options import ArchiveOptions
from sslkd.hmm.options import GMM_FILES, GmmOptions
from sslkd.io.specifiers import make_ark_scp_wspecifier
from sslkd.methods.options import METHODS
from sslkd.models.options import MODEL_FILES
from sslkd.recipes.layout import EVALUATION_FILES, Layout, Trial, join_all_paths, join_paths
from sslkd.training.options import TrainSettings, get_preset_settings
from sslkd.workflow.step import Sharding, Step

SAMPLE_FILES = ("feats.scp", "utt2spk", "utt2episode")
"""The outputs of draw-audio."""


def plan_gmm_training(
    layout: Layout, stage: int, name: str, flags: Sequence[str], inputs: Sequence[Path], feats: Path, output: Path
) -> Step:
    """Return the step that trains a GMM-HMM on the labels or transcripts that `flags` and `inputs` name."""
    flags = [*flags, *format_flags(layout.settings.gmm, GmmOptions()), f"--classes={layout.classes_path}"]
    command = ["train-gmm", *flags, f"scp:{feats}", output]
    return Step(stage, name, command, [*inputs, feats, layout.classes_path], join_paths(output, *GMM_FILES), "cmd")


class Method:
    """Plans one method's steps for one trial. Subclasses are registered in `sslkd.methods.options.METHODS`."""

    def __init__(self, layout: Layout, trial: Trial) -> None:
        self.layout, self.trial, self.settings = layout, trial, layout.settings

    @classmethod
    def check_data(cls, layout: Layout) -> None:
        """Raise UserError if DATA lacks a file that the method requires."""

    @classmethod
    def format_usage(cls, layout: Layout) -> Iterator[str]:
        """Yield the lines with which a finished run says how to use the method's model."""
        return iter(())

    @classmethod
    def plan_shared_steps(cls, layout: Layout) -> Iterator[Step]:
        """Yield the method's steps that do not depend on the trial."""
        return iter(())

    def plan_steps(self) -> Iterator[Step]:
        """Yield the method's steps for the trial, each after those that it depends on."""
        raise NotImplementedError

    def plan_reference_steps(self) -> Iterator[Step]:
        """Yield the steps of the upper bound that `MethodSpec.reference` names."""
        raise NotImplementedError

    def create_step(
        self, stage: int, name: str, command: Sequence[object], inputs: Sequence[Path], *outputs: Path
    ) -> Step:
        """Return the step TRIAL.`name`, which runs through --cmd."""
        return Step(stage, f"{self.trial.name}.{name}", command, inputs, outputs, "cmd")

    def create_table_step(
        self, stage: int, directory_name: str, stem: str, command: Sequence[object], inputs: Sequence[Path]
    ) -> Step:
        """Return a step that runs `command` with a wspecifier for TRIAL/`directory_name`/`stem`.{ark,scp}."""
        directory = self.trial.directory / directory_name
        command = [*command, make_ark_scp_wspecifier(directory, stem)]
        return self.create_step(stage, f"{directory_name}.{stem}", command, inputs, directory / f"{stem}.scp")

    def create_sharded_step(
        self, stage: int, name: str, command: Sequence[object], inputs: Sequence[Path], output: Path, stem: str
    ) -> Step:
        """Return a step whose --nj jobs write the table `stem`.scp in the directory `output`."""
        step = self.create_step(stage, name, command, inputs, output / f"{stem}.scp")
        return replace(step, sharding=Sharding(output, stem))

    def plan_audio_sampling(
        self, stage: int, name: str, directory: Path, flags: Sequence[str] = (), inputs: Sequence[Path] = ()
    ) -> Step:
        """Return the step that lists a sample of the unlabelled utterances in `directory`/audio."""
        command = ["draw-audio", *flags, self.trial.directory, directory / "audio"]
        splits = join_paths(self.trial.directory, "labelled", "unlabelled")
        inputs = [*inputs, *join_all_paths(splits, *SAMPLE_FILES)]
        outputs = join_paths(directory / "audio", *SAMPLE_FILES)
        return Step(stage, f"{self.trial.name}.{name}.audio", command, inputs, outputs)

    def plan_posterior_dump(self, stage: int, name: str, system: str, feats: Path, output: Path) -> Step:
        """Return the sharded step that writes the posteriors of `system` for `feats` to `output`/post.scp."""
        model = self.trial.directory / system
        flags = format_flags(self.settings.posteriors, ArchiveOptions()) + self.get_device_flags(system)
        command = ["dump-posteriors", *flags, model, f"scp:{feats}"]
        inputs = [*join_paths(model, *MODEL_FILES), feats]
        return self.request_gpu(self.create_sharded_step(stage, name, command, inputs, output, "post"), system)

    def plan_training(
        self,
        stage: int,
        system: str,
        role: str,
        settings: TrainSettings,
        posteriors: Path | None = None,
        feats: Path | None = None,
        initial_system: str | None = None,
        dev_directory: Path | None = None,
    ) -> Step:
        """Return the step that trains `system`, from the weights of `initial_system` if that is set."""
        layout, trial = self.layout, self.trial
        dev_directory = dev_directory or trial.evaluation_sets["dev"]
        uses_unlabelled_data = posteriors or settings.reconstruction
        feats = feats or (layout.train_directory if uses_unlabelled_data else trial.labelled_directory) / "feats.scp"
        tables = {"feats": feats, "ali": trial.labelled_directory / "ali.scp"}
        if posteriors:
            tables["posteriors"] = posteriors
        flags = [f"--{flag}=scp:{path}" for flag, path in tables.items()]
        flags += [f"--dev={dev_directory}", f"--classes={layout.classes_path}"]
        inputs = [*tables.values(), *join_paths(dev_directory, "feats.scp", "ali.scp"), layout.classes_path]
        preset = get_preset_settings(self.settings.preset, role)
        return self.create_training_step(stage, system, role, settings, preset, flags, inputs, initial_system)

    def create_training_step(
        self,
        stage: int,
        system: str,
        role: str,
        settings: TrainSettings,
        preset: TrainSettings,
        data_flags: Sequence[str],
        data_inputs: Sequence[Path],
        initial_system: str | None,
    ) -> Step:
        """Return the `train` step of `system`, with flags for the `settings` that differ from the role's `preset`."""
        trial, output = self.trial, self.trial.directory / system
        seed = settings.seed + trial.seed - self.settings.seed
        command = ["train", f"--role={role}", f"--preset={self.settings.preset}"]
        command += [*format_flags(replace(settings, seed=seed), preset), *data_flags]
        inputs = [*data_inputs, *settings.list_custom_source_files()]
        if self.settings.tensorboard:
            command.append(f"--tensorboard={self.layout.exp / 'tensorboard' / trial.name / system}")
        if initial_system:
            command.append(f"--init={trial.directory / initial_system}")
            inputs += join_paths(trial.directory / initial_system, *MODEL_FILES)
        step = self.create_step(stage, system, [*command, str(output)], inputs, *join_paths(output, *MODEL_FILES))
        gpu_count = 0 if settings.device == "cpu" else settings.ranks
        return replace(step, queue="train_cmd", gpu_count=gpu_count, settings=asdict(settings))

    def get_device_flags(self, system: str) -> list[str]:
        """Return the --device flag for a command that runs the model of `system`."""
        # A job on the CPU queue has no GPU even where training has one, so only "cpu" is forwarded.
        return ["--device=cpu"] if self.settings.get_network_settings(system).device == "cpu" else []

    def request_gpu(self, step: Step, system: str) -> Step:
        """Return `step`, which runs the model of `system`, with a GPU unless that model's device is cpu."""
        return step if self.get_device_flags(system) else replace(step, gpu_count=1)

    def get_system_arguments(self, system: str, posteriors: Sequence[Path]) -> tuple[list[str], list[Path]]:
        """Return the flags and the inputs for the stored `posteriors` or, if there are none, the system's model."""
        if posteriors:
            return [f"--posteriors=scp:{path}" for path in posteriors], list(posteriors)
        model = self.trial.directory / system
        return [f"--model={model}", *self.get_device_flags(system)], join_paths(model, *MODEL_FILES)

    def get_score_map_flags(self) -> list[str]:
        """Return the --score-map flag, if DATA has a score map."""
        return [f"--score-map={self.layout.score_map_path}"] if self.layout.score_map_path.exists() else []

    def plan_evaluation(self, system: str, posteriors: Sequence[Path] = ()) -> Step:
        """Return the step that scores the stored `posteriors` or, if there are none, the model of `system`."""
        trial, output = self.trial, self.trial.directory / system
        phones, ali = join_paths(trial.labelled_directory, "phones.text", "ali.scp")
        flags, inputs = self.get_system_arguments(system, posteriors)
        flags += [f"--train-phones={phones}", *trial.set_flags, *self.get_score_map_flags()]
        inputs += join_all_paths(trial.evaluation_sets.values(), *EVALUATION_FILES)
        inputs += [phones, ali, self.layout.score_map_path]
        outputs = join_paths(output, "scores.json", *(f"{name}.post.scp" for name in trial.evaluation_sets))
        step = self.create_step(7, f"{system}.evaluate", ["evaluate", *flags, output], inputs, *outputs)
        return step if posteriors else self.request_gpu(step, system)


def load_planner(method_name: str) -> type[Method]:
    """Import the planner class that the registry names for `method_name`."""
    return resolve_name(f"sslkd.recipes.{METHODS[method_name].planner}")
