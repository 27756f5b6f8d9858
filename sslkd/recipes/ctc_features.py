"""The steps that compute the inputs of CTC networks: a pretrained encoder's states, or log-mel features."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sslkd.config import format_flags
from sslkd.features.options import FbankOptions
from sslkd.models.frontends.options import EncoderOptions, StateArchiveOptions
from sslkd.recipes.layout import AUDIO_FILES, Layout, Trial, join_all_paths, join_paths
from sslkd.recipes.method import Method
from sslkd.workflow.step import Sharding, Step

AUDIO_LISTING_FILES = (*AUDIO_FILES, "utt2spk")


class CtcFeatures(NamedTuple):
    """One kind of features for all the audio of a trial."""

    directories: dict[str, Path]
    """The directory with the feats.scp of each of: labelled, audio (the training audio), dev and test."""
    labelled_text: Path
    """The transcripts of the labelled features, which may include perturbed copies."""
    encoder_files: list[Path]

    def get_scp(self, name: str) -> Path:
        """Return the feats.scp of the part `name`."""
        return self.directories[name] / "feats.scp"


def list_scored_sets(layout: Layout) -> dict[str, Path]:
    """Return the directories of dev and, if it has transcripts, of test."""
    has_test_text = not layout.is_prepared or (layout.data / "test/text").exists()
    return {name: path for name, path in layout.evaluation_sets.items() if name == "dev" or has_test_text}


class CtcFeaturePlanner(Method):
    """Plans the features of a trial. Those that do not depend on its labels are the same steps in every trial."""

    @property
    def _sources(self) -> dict[str, Path]:
        directories = {"labelled": self.trial.directory / "labelled", "audio": self.layout.exp / "ctc/audio"}
        return directories | list_scored_sets(self.layout)

    def _create_directory_step(
        self, stage: int, command: list[object], inputs: list[Path], directory: Path, *names: str
    ) -> Step:
        """Return the step that writes the files `names` in `directory`, and is named after it."""
        name = ".".join(directory.relative_to(self.layout.exp).parts)
        return Step(stage, name, [*command, directory], inputs, join_paths(directory, *names), "cmd")

    def plan_audio_listing(self) -> Step:
        """Return the step that lists up to ctc.max_hours of the training audio, whatever the budget."""
        train = self.layout.train_directory
        command = ["draw-ctc-audio", f"--max-hours={self.settings.ctc.max_hours}", train]
        inputs = join_paths(train, *AUDIO_LISTING_FILES, "utt2dur", "feats.scp")
        step = self._create_directory_step(4, command, inputs, self._sources["audio"], "utt2spk", *AUDIO_FILES)
        return replace(step, queue="local")

    def plan_units(self, trial: Trial) -> Step:
        """Return the step that derives the units from the transcripts of `trial`."""
        text, lexicon = trial.directory / "labelled/text", self.layout.data / "lexicon.txt"
        flags = [f"--lexicon={lexicon}"] if lexicon.exists() and self.settings.ctc.lexicon else []
        inputs = [text, lexicon] if flags else [text]
        step = self._create_directory_step(
            4, ["make-units", *flags, text], inputs, trial.directory / "ctc-units", "units.json"
        )
        return replace(step, queue="local")

    def plan_filterbanks(self, stage: int) -> tuple[CtcFeatures, list[Step]]:
        """Return the log-mel features, which have no normalisation, and their steps."""
        directories = self._locate_features(self.layout.exp / "ctc", "fbank")
        flags = [*format_flags(self.settings.ctc_fbank, FbankOptions()), "--cmvn=none", "--deltas=0"]
        steps = []
        for name, source in self._sources.items():
            command, inputs = ["make-fbank", *flags, source], join_paths(source, *AUDIO_LISTING_FILES)
            steps.append(self._create_directory_step(stage, command, inputs, directories[name], "feats.scp"))
        return CtcFeatures(directories, self._sources["labelled"] / "text", []), steps

    def plan_encoder_states(self) -> tuple[CtcFeatures, list[Step]]:
        """Return the states of --teacher-encoder, and their steps."""
        *steps, encoder_step = self._plan_encoder()
        encoder = encoder_step.outputs[0].parent
        directories = self._locate_features(encoder.parent, "states")
        state_steps = [self._plan_encoding(encoder_step, name, directory) for name, directory in directories.items()]
        steps += [
            replace(self.request_gpu(step, "ctc-seed"), queue="train_cmd") for step in (encoder_step, *state_steps)
        ]
        return CtcFeatures(directories, directories["labelled"] / "text", list(encoder_step.outputs)), steps

    def _locate_features(self, shared_directory: Path, kind: str) -> dict[str, Path]:
        return {
            name: (self.trial.directory if name == "labelled" else shared_directory) / kind / name
            for name in self._sources
        }

    def _plan_encoder(self) -> Iterator[Step]:
        """Yield the step that splits the encoder, after those that it needs.

        A probe selects the layers with the smallest budget's transcripts, which every other budget has too.
        """
        layout, settings, directory = self.layout, self.settings, self.layout.exp / "ctc"
        source = Path(settings.teacher_encoder)
        inputs = [source.absolute()] if source.is_dir() else []
        command: list[object] = ["make-encoder", *format_flags(settings.ctc_encoder, EncoderOptions())]
        command += [*self.get_device_flags("ctc-seed"), inputs[0] if inputs else settings.teacher_encoder]
        if not settings.ctc_encoder.layers:
            trial = layout.create_trial(settings.smallest_budget, self.trial.seed - settings.seed)
            yield (units_step := self.plan_units(trial))
            directory, labelled, dev = trial.directory, trial.directory / "labelled", layout.dev_directory
            command[1:1] = f"--units={units_step.outputs[0].parent}", f"--labelled={labelled}", f"--dev={dev}"
            inputs += [*units_step.outputs, *join_all_paths([labelled, dev], *AUDIO_LISTING_FILES, "text")]
        yield self._create_directory_step(
            4, command, inputs, directory / "ctc-encoder", "encoder.json", "top_layers.npz"
        )

    def _plan_encoding(self, encoder_step: Step, name: str, directory: Path) -> Step:
        source, options = self._sources[name], self.settings.ctc_states
        list_names = ["text"] if name == "labelled" else []
        options = options if name == "labelled" else replace(options, speeds=("1",))
        flags = format_flags(options, StateArchiveOptions()) + self.get_device_flags("ctc-seed")
        command = ["encode-audio", *flags, encoder_step.outputs[0].parent, source]
        inputs = [encoder_step.outputs[0], *join_paths(source, *AUDIO_LISTING_FILES, *list_names)]
        step = self._create_directory_step(4, command, inputs, directory, "feats.scp", *list_names)
        return replace(step, command=command, sharding=Sharding(directory, "feats")) if name == "audio" else step
