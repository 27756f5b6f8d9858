"""Stages 4 to 7 of self-training (Ma and Schwartz): decode, select, align, retrain, and repeat."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sslkd.config import format_flags
from sslkd.data.options import parse_budget
from sslkd.decode.options import GRAPH_FILES, SearchOptions
from sslkd.io.specifiers import is_input_file, strip_table_prefix
from sslkd.methods.selftrain.options import WORD_DECODER_FILES, ConfidenceOptions, SelectionOptions
from sslkd.models.options import MODEL_FILES
from sslkd.recipes.layout import join_paths
from sslkd.recipes.method import SAMPLE_FILES
from sslkd.recipes.word_recognition import SEED_SYSTEM, WordRecognitionMethod
from sslkd.training.options import TrainSettings
from sslkd.workflow.step import Step

_MMI_SEED_SYSTEM = "selftrain-mmi-seed"


class SelfTraining(WordRecognitionMethod):
    """Plans the rounds. Each trains by cross-entropy and then by MMI, and the MMI system decodes for the next round.

    A round's training data is stored in TRIAL/rounds/MMI_SYSTEM.
    """

    def plan_reference_steps(self) -> Iterator[Step]:
        """Yield the steps of the two seed systems, which are trained on the labelled data alone."""
        yield from self.plan_seed_steps()
        settings = self._apply_prior_scale(self.settings.recogniser_mmi)
        yield self.plan_training(4, _MMI_SEED_SYSTEM, "baseline", settings, initial_system=SEED_SYSTEM)
        yield from self.plan_scoring(5, _MMI_SEED_SYSTEM)

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps of the seed systems and of every round."""
        settings, options = self.settings, self.settings.selftrain
        yield from self.plan_reference_steps()
        pool_flags, pool_inputs = [], []
        if parse_budget(options.audio) < 100:
            pool_directory = self.layout.create_trial(options.audio).directory / "labelled"
            pool_flags, pool_inputs = [f"--among={pool_directory}"], [pool_directory / "feats.scp"]
        previous_system, teacher = SEED_SYSTEM, _MMI_SEED_SYSTEM
        for number, fraction in enumerate(options.audio_fractions, 1):
            suffix = f"-round-{number}" if number < options.rounds else ""
            system, mmi_system = f"selftrain{suffix}", f"selftrain-mmi{suffix}"
            directory = self.trial.directory / "rounds" / mmi_system
            yield self._plan_confidence_training(6, teacher, self.get_evaluation_lattices(teacher))
            yield self.plan_audio_sampling(6, mmi_system, directory, [f"--share={fraction}", *pool_flags], pool_inputs)
            yield from self._plan_targets(teacher, directory)
            yield self._plan_retraining(system, settings.round, directory, teacher, fallback=previous_system)
            yield self._plan_retraining(mmi_system, settings.round_mmi, directory, system, fallback=teacher)
            yield from self.plan_scoring(6, mmi_system)
            previous_system, teacher = system, mmi_system
        yield from self.plan_scoring(7, system)
        mmi_lattices = self.get_evaluation_lattices(mmi_system)
        yield self._plan_confidence_training(6, mmi_system, mmi_lattices)
        yield self._plan_confidence_training(7, system, self.get_evaluation_lattices(system), [*mmi_lattices.values()])
        yield from map(self._plan_word_decoder, (SEED_SYSTEM, system, mmi_system))

    def plan_student_targets(self) -> list[Step]:
        """Return the steps that label all unlabelled audio with the final system. The last writes the targets."""
        directory = self.trial.directory / "rounds/student-lexicon"
        return [self.plan_audio_sampling(6, directory.name, directory), *self._plan_targets("selftrain-mmi", directory)]

    def _apply_prior_scale(self, settings: TrainSettings) -> TrainSettings:
        """Give MMI the search's prior scale, unless `settings` overrides the default."""
        if not settings.mmi or settings.prior_scale != TrainSettings().prior_scale:
            return settings
        return replace(settings, prior_scale=self.settings.search.prior_scale)

    def _plan_retraining(
        self, system: str, settings: TrainSettings, round_directory: Path, initial_system: str, fallback: str
    ) -> Step:
        """Return the step that trains `system`, or copies the system `fallback` if the round selects nothing."""
        selection, fallback_directory = round_directory / "selection", self.trial.directory / fallback
        targets, feats = round_directory / "targets/post.scp", selection / "feats.scp"
        settings = self._apply_prior_scale(settings)
        step = self.plan_training(6, system, "student", settings, targets, feats, initial_system)
        flags = [f"--selection={selection}", f"--fallback={fallback_directory}"]
        inputs = [*step.inputs, selection / "text", *join_paths(fallback_directory, *MODEL_FILES)]
        return replace(step, command=[*step.command[:-1], *flags, step.command[-1]], inputs=inputs)

    def _plan_confidence_training(
        self, stage: int, system: str, lattices: dict[str, Path], second_system_lattices: Sequence[Path] = ()
    ) -> Step:
        directory = self.trial.directory / system
        scales = directory / "scales.json"
        flags, inputs = self.get_word_set_arguments(lattices)
        flags += [f"--config={scales}", *format_flags(self.settings.confidence, ConfidenceOptions())]
        flags += [f"--second=scp:{path}" for path in second_system_lattices]
        inputs += [*second_system_lattices, scales]
        outputs = join_paths(directory, "confidence.npz", "nce.json")
        return self.create_step(
            stage, f"{system}.confidence", ["train-confidence", *flags, directory], inputs, *outputs
        )

    def _plan_word_decoder(self, system: str) -> Step:
        """Return the step after which `sslkd recognize` gives words with the model of `system`."""
        directory, graph = self.trial.directory / system, self._graph_directory
        flags, inputs = self.get_word_set_arguments({"dev": self.get_evaluation_lattices(system)["dev"]})
        command = ["add-word-decoder", *flags, *format_flags(self.settings.search, SearchOptions()), graph, directory]
        inputs += [*join_paths(graph, *GRAPH_FILES), *join_paths(directory, "scales.json", *MODEL_FILES)]
        return self.create_step(7, f"{system}.decoder", command, inputs, *join_paths(directory, *WORD_DECODER_FILES))

    def _plan_lattice_import(self) -> tuple[Step, Step, Step]:
        """Return the steps that import selftrain.lattices, tune their scales, and train their confidence model."""
        options, system = self.settings.selftrain, "rounds/kaldi"
        word_table, source = Path(options.word_table).absolute(), strip_table_prefix(options.lattices)
        command = ["import-lattices", word_table, options.lattices]
        import_step = self.create_table_step(6, "lattices", "kaldi", command, [word_table])
        import_step = replace(import_step, sources=[f"{shlex.quote(source)} |" if is_input_file(source) else source])
        lattices, directory = {"dev": import_step.outputs[0]}, self.trial.directory / system
        flags, inputs = self.get_word_set_arguments(lattices)
        command = ["score-words", *flags, directory]
        tuning_step = self.create_step(6, "kaldi.scales", command, inputs, directory / "scales.json")
        # wer.json and nce.json are not declared as outputs, because this is not a system of the report.
        step = self._plan_confidence_training(6, system, lattices)
        confidence_step = replace(step, name=f"{self.trial.name}.kaldi.confidence", outputs=step.outputs[:1])
        return import_step, tuning_step, confidence_step

    def _plan_targets(self, teacher: str, round_directory: Path) -> Iterator[Step]:
        """Yield the steps that decode `round_directory`/audio with `teacher`, select hypotheses, and align them."""
        settings, options, name = self.settings, self.settings.selftrain, round_directory.name
        dump_step, lattice_step = self.plan_transcription(6, name, teacher, round_directory)
        yield dump_step
        if teacher == _MMI_SEED_SYSTEM and options.lattices:
            lattice_step, tuning_step, confidence_step = self._plan_lattice_import()
            yield from (lattice_step, tuning_step, confidence_step)
            confidence = confidence_step.outputs[0]
        else:
            yield lattice_step
            confidence = self.trial.directory / teacher / "confidence.npz"
        lattices, posteriors = lattice_step.outputs[0], dump_step.outputs[0]

        audio, selection, targets = join_paths(round_directory, "audio", "selection", "targets")
        selection_options = settings.selection if options.uses_selection else replace(settings.selection, select="none")
        flags = [*format_flags(selection_options, SelectionOptions()), f"--labelled={self.trial.labelled_directory}"]
        command = ["select-hypotheses", *flags, confidence, f"scp:{lattices}", audio, selection]
        inputs = [confidence, lattices, *join_paths(audio, *SAMPLE_FILES), self.trial.labelled_directory / "feats.scp"]
        outputs = join_paths(selection, "words.ctm", "feats.scp", "text", "summary.json")
        yield self.create_step(6, f"{name}.selection", command, inputs, *outputs)

        words_ctm = outputs[0]
        flags, inputs = self.layout.get_lexicon_arguments()
        flags += format_flags(SearchOptions(prior_scale=settings.search.prior_scale), SearchOptions())
        flags += [] if options.weighting else ["--weighting=false"]
        command = ["make-targets", *flags, f"scp:{posteriors}", words_ctm]
        yield self.create_sharded_step(6, f"{name}.targets", command, [*inputs, posteriors, words_ctm], targets, "post")
