"""Stages 4 to 7 of teacher-student training."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from sslkd.config import format_flags
from sslkd.data.options import ArchiveOptions
from sslkd.decode.options import LatticeOptions
from sslkd.errors import UserError
from sslkd.io.specifiers import is_input_file, parse_rspecifier
from sslkd.io.textfile import read_json
from sslkd.models.options import ENCODER_FILES, MODEL_FILES, get_dev_accuracy
from sslkd.recipes.layout import AUDIO_FILES, Layout, join_all_paths, join_paths
from sslkd.recipes.method import Method
from sslkd.recipes.propagation import PropagationMethod
from sslkd.recipes.selftrain import SelfTraining
from sslkd.training.options import TrainSettings
from sslkd.transform.options import MAX_ADAPTED_COEFFICIENTS
from sslkd.workflow.step import Sharding, Step

_FIRST_PASS = "first-pass"
# Above the largest number of --repeats, whose seeds are consecutive.
_SEED_STRIDE = 1000


def _read_dev_accuracy(model_directory: Path) -> float:
    return get_dev_accuracy(read_json(model_directory / "model.json")["training"]) or 0


class Distillation(Method):
    """Plans the teachers, the baseline, the students and the oracle."""

    @classmethod
    def format_usage(cls, layout: Layout) -> Iterator[str]:
        """Yield the command for the best student on dev, and say whether DATA allows a better one."""
        students = [layout.create_trial(budget).directory / "student" for budget in layout.settings.budgets]
        student = max(students, key=_read_dev_accuracy)
        yield "For the student's posteriors, on features like those of this run:"
        yield f"  sslkd dump-posteriors {shlex.quote(str(student))} scp:feats.scp ark,scp:post.ark,post.scp"
        has_text = layout.lm_text_path.exists() or layout.user_arpa_path
        has_words = all(path.exists() for path in join_paths(layout.data, "lexicon.txt", "train/text"))
        if has_text and has_words and "selftrain" not in layout.settings.methods:
            yield "DATA has a lexicon and text. With few labels, --methods distill,selftrain gives a better student."

    @classmethod
    def plan_shared_steps(cls, layout: Layout) -> Iterator[Step]:
        """Yield the step that imports --teacher-posteriors, if that is set."""
        settings = layout.settings
        if not settings.teacher_posteriors:
            return
        source = parse_rspecifier(settings.teacher_posteriors).source
        if source == "-":
            raise UserError("--teacher-posteriors cannot be standard input; give a file, or 'ark:COMMAND |'")
        if is_input_file(source):
            source = f"{shlex.quote(settings.teacher_posteriors)} |"
        feats = join_all_paths([layout.train_directory, *layout.evaluation_sets.values()], "feats.scp")
        optional_paths = {"priors": settings.teacher_priors, "expect-classes": settings.teacher_classes}
        paths_by_flag = {flag: Path(path).absolute() for flag, path in optional_paths.items() if path}
        output = layout.exp / "post/post.scp"
        command = ["copy-posteriors", f"--classes={layout.classes_path}", f"--encoding={settings.teacher_encoding}"]
        command += [f"--{flag}={path}" for flag, path in paths_by_flag.items()]
        command += [f"--feats=scp:{path}" for path in feats]
        command += format_flags(settings.posteriors, ArchiveOptions())
        command += [settings.teacher_posteriors, f"ark,scp:{output.with_suffix('.ark')},{output}"]
        inputs = [layout.classes_path, *feats, *paths_by_flag.values()]
        yield Step(5, "post", command, inputs, [output], "cmd", sources=[source])

    def plan_steps(self) -> Iterator[Step]:
        """Yield the steps of the teacher, the baseline, and the student or its variants."""
        settings, is_external = self.settings, bool(self.settings.teacher_posteriors)
        posteriors = (self.layout.exp if is_external else self.trial.directory) / "post/post.scp"
        if not is_external:
            feats = self.layout.train_directory / "feats.scp"
            if self._adapts_speakers:
                yield from (adaptation_steps := self._plan_adaptation(feats))
                feats = adaptation_steps[-1].outputs[0]
            yield from self._plan_teachers(feats)
            yield self.plan_posterior_dump(5, "post", "teacher", feats, posteriors.parent)
        yield self.plan_training(4, "baseline", "baseline", settings.baseline)
        variants = {
            f"student-{name}": (student_settings, posteriors)
            for name, student_settings in settings.build_student_variants().items()
        }
        for system, student_settings, target_steps in self._plan_alternative_targets(posteriors):
            yield from target_steps
            variants = variants or {"student-plain": (settings.student, posteriors)}
            variants[system] = student_settings, target_steps[-1].outputs[0]
        for system, (student_settings, targets) in (variants or {"student": (settings.student, posteriors)}).items():
            yield self.plan_training(6, system, "student", student_settings, targets)
        if variants:
            yield self._plan_model_selection(6, list(variants), "student")
        for system in ("baseline", "teacher", "student"):
            yield from self._plan_scoring(system, [posteriors] if is_external and system == "teacher" else [])
        yield from map(self.plan_evaluation, variants)

    def plan_reference_steps(self) -> Iterator[Step]:
        """Yield the steps of the oracle, which is a copy of the baseline if a budget is 100."""
        if self.layout.full_budget:
            yield self._plan_model_selection(4, ["baseline"], "oracle")
        else:
            yield self.plan_training(4, "oracle", "baseline", self.settings.baseline)
        yield from self._plan_scoring("oracle", [])

    def _plan_alternative_targets(self, posteriors: Path) -> Iterator[tuple[str, TrainSettings, list[Step]]]:
        """Yield the name and settings of each student with other targets, and the steps whose last writes those."""
        student = self.settings.student
        if self.settings.smooth_teacher:
            yield "student-pmp", student, PropagationMethod(self.layout, self.trial).plan_teacher_smoothing(posteriors)
        if "selftrain" in self.settings.methods:
            # Aligned labels are one-hot already, and have the lexicon's class frequencies.
            student = replace(student, temperature=1.0, match_priors=False)
            yield "student-lexicon", student, SelfTraining(self.layout, self.trial).plan_student_targets()

    @property
    def _adapts_speakers(self) -> bool:
        """auto leaves the user's own features as they are, which may be adapted already, and have unknown columns."""
        settings, features = self.settings, self.settings.features
        if settings.adapt_speakers != "auto":
            return settings.adapt_speakers == "true"
        has_plain_cepstra = settings.spectrum_kind == "mfcc" and not (features.splice or features.transform)
        is_adaptable = has_plain_cepstra and settings.mfcc.num_ceps <= MAX_ADAPTED_COEFFICIENTS
        is_default_teacher = settings.preset == "default" and settings.generations > 1 and not settings.teacher_encoder
        return is_default_teacher and is_adaptable and not self.layout.uses_existing_feats

    def _plan_adaptation(self, feats: Path) -> list[Step]:
        """Return the steps whose last writes `feats` as adapted to each speaker, from a first network's posteriors."""
        training_step = self.plan_training(4, _FIRST_PASS, "teacher", self.settings.first_pass)
        dump_step = self.plan_posterior_dump(4, "post-0", _FIRST_PASS, feats, self.trial.directory / "post-0")
        posteriors, utt2spk = dump_step.outputs[0], feats.with_name("utt2spk")
        command = ["adapt-feats", f"--utt2spk={utt2spk}", f"scp:{posteriors}", f"scp:{feats}"]
        step = self.create_table_step(4, "adapted", "feats", command, [posteriors, feats, utt2spk])
        return [training_step, dump_step, step]

    def _plan_teachers(self, feats: Path) -> Iterator[Step]:
        """Yield the steps of each generation, which reads the training set's `feats`, and the choice of the best."""
        settings = self.settings
        systems = [f"teacher-{number}" for number in range(1, settings.generations + 1)]
        systems = systems if len(systems) > 1 else ["teacher"]
        if settings.teacher_encoder:
            yield from self._plan_encoder_teacher(systems[0])
        else:
            labelled_feats = feats if self._adapts_speakers else None
            yield self.plan_training(4, systems[0], "teacher", settings.teacher, feats=labelled_feats)
        for number, (previous_system, system) in enumerate(pairwise(systems), 1):
            directory = self.trial.directory / f"post-{number}"
            yield (dump_step := self.plan_posterior_dump(4, directory.name, previous_system, feats, directory))
            # The first generation has its own architecture. The later ones continue, with new augmentation.
            initial_system = previous_system if number > 1 else None
            network = replace(settings.generation, seed=settings.generation.seed + _SEED_STRIDE * (number - 1))
            yield self.plan_training(4, system, "student", network, dump_step.outputs[0], feats, initial_system)
        if len(systems) > 1:
            yield self._plan_model_selection(4, systems, "teacher")

    def _plan_encoder_teacher(self, system: str) -> Iterator[Step]:
        """Yield the steps that store a pretrained encoder's states, and train `system` on them."""
        trial, settings, output = self.trial, self.settings, self.trial.directory / "encoder"
        set_directories = trial.labelled_directory, trial.evaluation_sets["dev"]
        inputs = join_all_paths(set_directories, "feats.scp", "ali.scp", *AUDIO_FILES)
        encoder: str | Path = settings.teacher_encoder
        if Path(encoder).is_dir():
            encoder = Path(encoder).absolute()
            inputs.append(encoder)
        flags = [f"--layer={layer}" for layer in settings.encoder_layers] + self.get_device_flags("teacher")
        command = ["store-states", *flags, encoder, *set_directories, output]
        outputs = join_paths(output, "labelled.scp", "feats.scp", "ali.scp", *ENCODER_FILES)
        yield self.request_gpu(Step(4, f"{trial.name}.encoder", command, inputs, outputs, "train_cmd"), "teacher")
        step = self.plan_training(4, system, "teacher", settings.teacher, feats=outputs[0], dev_directory=output)
        yield replace(step, outputs=[*step.outputs, *join_paths(trial.directory / system, *ENCODER_FILES)])

    def _plan_model_selection(self, stage: int, candidates: list[str], system: str) -> Step:
        *models, output = join_paths(self.trial.directory, *candidates, system)
        flags = ["--or-first"] if system != "student" or "student-lexicon" in candidates else []
        inputs, outputs = join_all_paths(models, *MODEL_FILES), join_paths(output, *MODEL_FILES)
        return Step(stage, f"{self.trial.name}.{system}", ["select-model", *flags, *models, output], inputs, outputs)

    def _plan_scoring(self, system: str, posteriors: Sequence[Path]) -> Iterator[Step]:
        """Yield the evaluation of `system` and, with --kaldi-graph-dir, its decoding and WER scoring by Kaldi."""
        yield self.plan_evaluation(system, posteriors)
        if not self.settings.kaldi_graph_dir:
            return
        directory = self.trial.directory / system
        graph = Path(self.settings.kaldi_graph_dir).absolute()
        kaldi_model = self.layout.kaldi_ali_directories[0] / "final.mdl"
        sources = [str(path) for path in (kaldi_model, graph / "HCLG.fst", graph / "words.txt")]
        flags, inputs = self.get_system_arguments(system, posteriors)
        flags += format_flags(self.settings.lattices, LatticeOptions())
        scoring_inputs = []
        for set_name, set_directory in self.trial.evaluation_sets.items():
            feats, lattices = set_directory / "feats.scp", directory / f"decode_{set_name}"
            command = ["kaldi-decode", *flags, kaldi_model, graph, f"scp:{feats}"]
            step = self.create_step(7, f"{system}.decode.{set_name}", command, [*inputs, feats], lattices)
            step = replace(step, sharding=Sharding(lattices), sources=sources)
            yield step if posteriors else self.request_gpu(step, system)
            scoring_inputs += [lattices, *join_paths(set_directory, "text", "utt2spk")]
        command = ["kaldi-score", *self.trial.set_flags, graph, directory]
        step = self.create_step(7, f"{system}.wer", command, scoring_inputs, directory / "wer.json")
        yield replace(step, sources=sources)
