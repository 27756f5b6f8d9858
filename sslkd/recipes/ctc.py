"""Stages 4 to 7 of CTC on transcripts: a seed, rounds of self-training, and a streaming student."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sslkd.config import format_flags
from sslkd.decode.ctc_options import CTC_DECODER_FILE, CTC_GRAPH_FILE, CtcGraphOptions
from sslkd.errors import UserError
from sslkd.io.textfile import read_json
from sslkd.methods.selftrain.options import CtcSelectionOptions
from sslkd.models.options import MODEL_FILES
from sslkd.recipes.ctc_features import CtcFeaturePlanner, CtcFeatures, list_scored_sets
from sslkd.recipes.layout import Layout, Trial, join_all_paths, join_paths
from sslkd.recipes.word_recognition import WordRecognitionMethod
from sslkd.training.options import TrainSettings, get_preset_settings
from sslkd.workflow.step import Step

_SEED, _TEACHER, _BASELINE, _STUDENT = "ctc-seed", "ctc-teacher", "ctc-baseline", "ctc-student"
_DECODER_FILES = (CTC_DECODER_FILE, CTC_GRAPH_FILE)
_DURATION_FILES = ("utt2spk", "utt2dur", "feats.scp")


class CtcMethod(WordRecognitionMethod):
    """Plans the CTC systems. A round's training data is stored in TRIAL/rounds/SYSTEM."""

    def __init__(self, layout: Layout, trial: Trial) -> None:
        super().__init__(layout, trial)
        self._units, self._graph, self._unlabelled = join_paths(trial.directory, "ctc-units", "ctc-graph", "unlabelled")
        self._scored_sets = list_scored_sets(layout)

    @classmethod
    def check_data(cls, layout: Layout) -> None:
        """Raise UserError unless every set has audio, and train has transcripts."""
        if not (text := layout.data / "train/text").exists():
            raise UserError(f"{text}: is missing; --methods ctc needs the transcripts of some training utterances")
        has_labelled_dev_set = "dev" in layout.set_names and layout.has_labels("dev")
        if layout.settings.uses_frame_labels and has_labelled_dev_set and not (layout.data / "dev/text").exists():
            raise UserError(f"{layout.data / 'dev/text'}: is missing; add it, or run --methods ctc alone")
        for path in join_all_paths(join_paths(layout.data, *layout.set_names), "wav.scp"):
            if not path.exists():
                raise UserError(f"{path}: is missing; --methods ctc computes its features from the audio")

    @classmethod
    def format_usage(cls, layout: Layout) -> Iterator[str]:
        """Yield the command that recognises recordings with the best teacher on dev, and that of its student."""
        directories = [layout.create_trial(budget).directory for budget in layout.settings.budgets]

        def read_dev_wer(model: Path) -> float:
            return read_json(model / CTC_DECODER_FILE)["dev_wer"]

        directory = min(directories, key=lambda directory: read_dev_wer(directory / _TEACHER))
        teacher, student = join_paths(directory, _TEACHER, _STUDENT)
        yield f"To transcribe recordings, use {_TEACHER}, which has a dev WER of {read_dev_wer(teacher):.1f}%:"
        yield f"  sslkd recognize --format txt {shlex.quote(str(teacher))} RECORDINGS"
        if layout.settings.ctc.student:
            samples = f"16-bit mono samples at {layout.settings.ctc_fbank.sample_frequency:g} Hz"
            yield f"For live speech, as {samples}, use {_STUDENT}, which has {read_dev_wer(student):.1f}%:"
            yield f"  sslkd stream-words {shlex.quote(str(student))} <SAMPLES"

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps of the four systems, and of the rounds."""
        settings, planner = self.settings, CtcFeaturePlanner(self.layout, self.trial)
        yield planner.plan_audio_listing()
        yield planner.plan_units(self.trial)
        features, steps = planner.plan_encoder_states() if settings.teacher_encoder else planner.plan_filterbanks(4)
        yield from steps
        yield from self._plan_graph()
        yield self._plan_ctc_training(4, _SEED, "teacher", settings.ctc_seed, features)
        yield from self._plan_tuning_and_scoring(4, _SEED, features)
        yield from self._plan_teacher(features)

        directory = self.trial.directory / "ctc-post"
        dump_step, decoding_step = self._plan_transcription(5, _TEACHER, features.get_scp("audio"), directory)
        yield from (dump_step, decoding_step)
        if not settings.ctc.student:
            return
        teacher_tables = {"posteriors": dump_step.outputs[0]}
        if settings.teacher_encoder:
            teacher_tables["states"] = features.get_scp("audio")
            features, steps = planner.plan_filterbanks(6)
            yield from steps
        options = replace(settings.ctc_selection, min_confidence=0.0)
        selection = self.trial.directory / "rounds" / _STUDENT / "selection"
        yield self._plan_selection(6, decoding_step.outputs[0], self._unlabelled, features, options, selection)
        step = self._plan_ctc_training(6, _STUDENT, "student", settings.ctc_student, features, selection)
        flags = [f"--{flag}=scp:{path}" for flag, path in teacher_tables.items()]
        command = [*step.command[:-1], *flags, step.command[-1]]
        yield replace(step, command=command, inputs=[*step.inputs, *teacher_tables.values()])
        yield self._plan_ctc_training(6, _BASELINE, "baseline", settings.ctc_baseline, features)
        for system in (_STUDENT, _BASELINE):
            yield from self._plan_tuning_and_scoring(6, system, features)

    def _plan_graph(self) -> Iterator[Step]:
        layout = self.layout
        sources = {"transcripts": self.trial.directory / "labelled/text"}
        if layout.user_arpa_path:
            sources["arpa"] = layout.user_arpa_path
        elif layout.lm_text_path.exists():
            yield (text_step := self.plan_text_filtering())
            sources["lm-text"] = text_step.outputs[0]
        if (word_list := layout.data / "words.txt").exists():
            sources["word-list"] = word_list
        flags = [f"--{flag}={path}" for flag, path in sources.items()]
        flags += format_flags(self.settings.ctc_graph, CtcGraphOptions())
        command, inputs = ["make-ctc-graph", *flags, self._units, self._graph], [self._units / "units.json"]
        yield self.create_step(4, "ctc-graph", command, [*inputs, *sources.values()], self._graph / CTC_GRAPH_FILE)

    def _plan_teacher(self, features: CtcFeatures) -> Iterator[Step]:
        """Yield the rounds, whose first steps decide whether the others run, and then the choice of the best."""
        options, previous_system, previous_fraction = self.settings.ctc, _SEED, 1.0
        history_flags = [f"--model={self.trial.directory / _SEED}"]
        history_inputs = [self.trial.directory / _SEED / CTC_DECODER_FILE]
        models = [self.trial.directory / _SEED]
        for number, fraction in enumerate(options.audio_fractions, 1):
            system = f"{_TEACHER}-round-{number}"
            model, audio = join_paths(self.trial.directory, system, f"rounds/{system}/audio")
            feats = features.get_scp("audio")
            # A round on part of the audio does not show whether more audio would help.
            patience = options.patience if previous_fraction == 1 else 0
            flags = [f"--feats={feats}", f"--share={fraction}", f"--max-hours={options.round_hours}"]
            command = ["draw-ctc-audio", *flags, f"--patience={patience}", *history_flags, self._unlabelled, audio]
            inputs = [feats, *history_inputs, *join_paths(self._unlabelled, *_DURATION_FILES)]
            yield Step(4, f"{self.trial.name}.{system}.audio", command, inputs, join_paths(audio, *_DURATION_FILES))
            for step in self._plan_round(system, previous_system, audio, features):
                yield replace(step, guard=audio / "utt2spk")
            history_flags += [f"--round-audio={audio}", f"--model={model}"]
            history_inputs += [audio / "utt2spk", model / CTC_DECODER_FILE]
            models.append(model)
            previous_system, previous_fraction = system, fraction
        teacher = self.trial.directory / _TEACHER
        inputs = [*history_inputs, *join_all_paths(models, *MODEL_FILES, CTC_GRAPH_FILE)]
        outputs = join_paths(teacher, *MODEL_FILES, *_DECODER_FILES)
        yield Step(4, f"{self.trial.name}.{_TEACHER}", ["select-ctc-model", *history_flags, teacher], inputs, outputs)
        yield from self._plan_scoring(_TEACHER, features)

    def _plan_round(self, system: str, previous_system: str, audio: Path, features: CtcFeatures) -> Iterator[Step]:
        settings, selection = self.settings, audio.with_name("selection")
        dump_step, decoding_step = self._plan_transcription(4, previous_system, audio / "feats.scp", audio.parent)
        yield from (dump_step, decoding_step)
        options = settings.ctc_selection
        options = options if settings.ctc.uses_selection else replace(options, min_confidence=0.0)
        yield self._plan_selection(4, decoding_step.outputs[0], audio, features, options, selection)
        initial_system = previous_system if settings.ctc.warm_start else None
        yield self._plan_ctc_training(4, system, "teacher", settings.ctc_round, features, selection, initial_system)
        yield from self._plan_tuning_and_scoring(4, system, features)

    def _plan_transcription(self, stage: int, system: str, feats: Path, directory: Path) -> tuple[Step, Step]:
        """Return the steps that write `directory`/post.scp and `directory`/words.ctm."""
        dump_step = self.plan_posterior_dump(stage, f"{directory.name}.post", system, feats, directory)
        name = f"{directory.name}.words"
        return dump_step, self._plan_decoding(stage, name, system, dump_step.outputs[0], directory / "words.ctm")

    def _plan_decoding(self, stage: int, name: str, system: str, posteriors: Path, ctm: Path) -> Step:
        model = self.trial.directory / system
        inputs = [*join_paths(model, *_DECODER_FILES), posteriors]
        return self.create_step(stage, name, ["decode-ctc", model, f"scp:{posteriors}", ctm], inputs, ctm)

    def _plan_selection(
        self, stage: int, ctm: Path, audio: Path, features: CtcFeatures, options: CtcSelectionOptions, output: Path
    ) -> Step:
        feats, labelled_feats = features.get_scp("audio"), features.get_scp("labelled")
        flags = [*format_flags(options, CtcSelectionOptions()), f"--feats={feats}", f"--labelled={labelled_feats}"]
        command = ["select-transcripts", *flags, ctm, audio, output]
        inputs = [ctm, feats, labelled_feats, *join_paths(audio, *_DURATION_FILES)]
        outputs = join_paths(output, "feats.scp", "text", "utt2weight", "summary.json")
        return Step(stage, f"{self.trial.name}.{output.parent.name}.selection", command, inputs, outputs)

    def _plan_ctc_training(
        self,
        stage: int,
        system: str,
        role: str,
        settings: TrainSettings,
        features: CtcFeatures,
        selection: Path | None = None,
        initial_system: str | None = None,
    ) -> Step:
        """Return the step that trains `system` on the transcripts, and on the decoded ones in `selection`."""
        feats = selection / "feats.scp" if selection else features.get_scp("labelled")
        paths = [("text", features.labelled_text), ("dev-text", self.layout.dev_directory / "text")]
        paths += [("text", selection / "text"), ("weights", selection / "utt2weight")] if selection else []
        flags = ["--criterion=ctc", f"--units={self._units}", f"--feats=scp:{feats}"]
        flags += [f"--dev={features.directories['dev']}", *(f"--{flag}={path}" for flag, path in paths)]
        inputs = [self._units / "units.json", feats, features.get_scp("dev"), *features.encoder_files]
        inputs += [path for _, path in paths]
        preset = get_preset_settings(self.settings.preset, role, "ctc")
        return self.create_training_step(stage, system, role, settings, preset, flags, inputs, initial_system)

    def _plan_set_dump(self, stage: int, system: str, set_name: str, features: CtcFeatures) -> Step:
        model, feats = self.trial.directory / system, features.get_scp(set_name)
        command = ["dump-posteriors", *self.get_device_flags(system), model, f"scp:{feats}"]
        inputs = [*join_paths(model, *MODEL_FILES), feats]
        step = self.create_table_step(stage, "ctc-decode", f"{system}.{set_name}", command, inputs)
        return self.request_gpu(step, system)

    def _plan_tuning_and_scoring(self, stage: int, system: str, features: CtcFeatures) -> Iterator[Step]:
        """Yield the steps that add a decoder to the directory of `system`, and then those that score it."""
        model, dev = self.trial.directory / system, self.layout.dev_directory
        yield (dump_step := self._plan_set_dump(stage, system, "dev", features))
        command = ["tune-ctc", f"--dev={dev}", self._graph, f"scp:{dump_step.outputs[0]}", model]
        inputs = [*join_paths(model, *MODEL_FILES), self._graph / CTC_GRAPH_FILE, *dump_step.outputs, dev / "text"]
        yield self.create_step(stage, f"{system}.tune", command, inputs, *join_paths(model, *_DECODER_FILES))
        yield from self._plan_scoring(system, features, dump_step)

    def _plan_scoring(self, system: str, features: CtcFeatures, dev_dump_step: Step | None = None) -> Iterator[Step]:
        """Yield stage 7's steps for `system`. No other step reads the posteriors or the words of the test set."""
        model = self.trial.directory / system
        flags, inputs = [], join_paths(model, *MODEL_FILES, *_DECODER_FILES)
        for name, directory in self._scored_sets.items():
            if not (dump_step := dev_dump_step if name == "dev" else None):
                yield (dump_step := self._plan_set_dump(7, system, name, features))
            ctm = dump_step.outputs[0].with_suffix(".ctm")
            yield self._plan_decoding(7, f"{system}.decode.{name}", system, dump_step.outputs[0], ctm)
            flags += [f"--{name}={directory}", f"--{name}-hyp={ctm}"]
            inputs += [ctm, *join_paths(directory, "text", "utt2spk")]
        yield self.create_step(7, f"{system}.wer", ["score-ctc", *flags, model], inputs, model / "wer.json")
