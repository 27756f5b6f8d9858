"""Plans the pipeline: the sslkd commands of each stage, with their inputs and outputs."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sslkd.config import format_flags
from sslkd.data.datadir import LABEL_FILES, SET_NAMES
from sslkd.data.options import LabelBudget, parse_budget
from sslkd.errors import UserError
from sslkd.features.options import PostprocessOptions
from sslkd.hmm.options import GMM_FILES
from sslkd.methods.options import METHODS
from sslkd.recipes.layout import AUDIO_FILES, SET_FILES, Layout, Trial, join_all_paths, join_paths
from sslkd.recipes.method import load_planner, plan_gmm_training
from sslkd.recipes.settings import RunSettings
from sslkd.report.options import RUNS_FILE
from sslkd.workflow.step import Sharding, Step

_LABEL_INPUTS = ("utt2spk", "segments", "utt2channel", "reco2file_and_channel", *LABEL_FILES)
_DIRECTORY_FILES = ("utt2uniq", "utt2episode", "wav.scp", "feats.scp", "text", *_LABEL_INPUTS)
_SCORE_FILES = ("scores.json", "wer.json", "nce.json")
_FRAMING_FLAGS = ("--frame-length=", "--frame-shift=", "--snip-edges=")

_DEPENDENCY_METHODS = {name for spec in METHODS.values() for name in spec.optional_dependencies}
_PLANNING_ORDER = sorted(METHODS, key=lambda name: name not in _DEPENDENCY_METHODS)


def list_score_files(steps: Iterable[Step]) -> list[Path]:
    """Return the outputs of `steps` that the report reads, without duplicates."""
    return list(dict.fromkeys(path for step in steps for path in step.outputs if path.name in _SCORE_FILES))


class CorpusPreparation(NamedTuple):
    """Stage 0: the command that writes DATA, without that last argument, and its inputs."""

    command: Sequence[object]
    inputs: Sequence[Path] = ()
    transcribed: bool = False
    """The corpus has transcripts but no frame labels."""

    def create_step(self, data: Path) -> Step:
        """Return the step that writes the corpus to `data`."""
        outputs = join_all_paths(join_paths(data, *SET_NAMES), "wav.scp", "utt2spk", "phones.ctm", "text")
        outputs += join_paths(data, "classes.txt", "score_map.txt", "lexicon.txt", "lm_text.txt")
        return Step(0, "prepare", [*self.command, data], self.inputs, outputs)


class Pipeline(Layout):
    """Plans stages 1 to 3 and the report, which all methods share, and collects each method's steps."""

    def plan_shared_steps(self) -> list[Step]:
        """Return the steps that do not depend on the budget."""
        if self.settings.uses_frame_labels:
            steps = [*self._plan_features(), *self._plan_alignments(), self._plan_sets()]
        else:
            steps = [self._create_sets_step(["make-ctc-sets"], ["sets"], [])]
        return steps + [step for name in self.settings.methods for step in load_planner(name).plan_shared_steps(self)]

    def plan_budget_steps(self, budget: str, methods: Sequence[str]) -> list[Step]:
        """Return the steps of `methods` at `budget`, for every repeat. Steps that methods share are repeated."""
        methods = [name for name in _PLANNING_ORDER if name in methods]
        steps: list[Step] = []
        for repeat_index in range(self.settings.repeats):
            trial = self.create_trial(budget, repeat_index)
            steps += self._plan_split(budget, trial)
            steps += [step for name in methods for step in load_planner(name)(self, trial).plan_steps()]
        for name in methods:
            # selftrain.audio is 100, or larger than every budget.
            if METHODS[name].reference == "supervised" and not LabelBudget.parse(budget).is_full:
                steps += self._plan_reference(name, self.settings.selftrain.audio)
        return steps

    def plan_oracle_steps(self) -> list[Step]:
        """Return the steps of the oracle, which is the baseline with all labels; none if it is disabled."""
        method = self.settings.oracle_method
        return self._plan_reference(method, self.full_budget or "100") if method and self.settings.has_oracle else []

    def _plan_reference(self, method: str, budget: str) -> list[Step]:
        trial = self.create_trial(budget)
        return [*self._plan_split(budget, trial), *load_planner(method)(self, trial).plan_reference_steps()]

    def plan_report(self, steps: Sequence[Step], supervised_budget: str) -> Step:
        """Return the step that reports the scores of `steps`, with self-training relative to `supervised_budget`."""
        score_files = list_score_files(steps)
        labelled_directories = dict.fromkeys(path.parents[1] / "labelled" for path in score_files)
        summaries = join_all_paths([self.dev_directory, *labelled_directories], "summary.json")
        inputs = [*score_files, *summaries, self.data / "corpus.txt", self.exp / RUNS_FILE]
        outputs = join_paths(self.exp, "results.json", "report.html", "report.md")
        flags = [f"--data={self.data}"]
        flags += [f"--supervised={supervised_budget}"] if parse_budget(supervised_budget) < 100 else []
        flags += ["--skip-missing"] if any(step.guard for step in steps) else []
        return Step(7, "report", ["report", *flags, self.exp, *score_files], inputs, outputs, is_summary=True)

    def _plan_split(self, budget: str, trial: Trial) -> Iterator[Step]:
        labelled, unlabelled, gmm = join_paths(trial.directory, "labelled", "unlabelled", "aligner")
        flags = [f"--budget={budget}", f"--seed={trial.seed}", f"--draw={self.settings.draw}"]
        command = ["split", *flags, self.train_directory, trial.directory]
        inputs = join_paths(self.train_directory, *SET_FILES)
        yield Step(3, f"{trial.name}.split", command, inputs, join_all_paths([labelled, unlabelled], *SET_FILES))
        if trial.labelled_directory == labelled:
            return
        yield self._plan_aligner_training(3, f"{trial.name}.aligner", labelled / "feats.scp", labelled / "text", gmm)
        for source, output in (labelled, trial.labelled_directory), (self.dev_directory, trial.evaluation_sets["dev"]):
            if source != output:
                name, feats, text = f"{trial.name}.align.{output.name}", source / "feats.scp", source / "text"
                yield self._plan_forced_alignment(3, name, gmm, feats, text, output, as_set=True)

    def _plan_aligner_training(self, stage: int, name: str, feats: Path, text: Path, gmm: Path) -> Step:
        flags, inputs = self.get_lexicon_arguments()
        return plan_gmm_training(self, stage, name, [*flags, f"--text={text}"], [*inputs, text], feats, gmm)

    def _plan_forced_alignment(
        self, stage: int, name: str, gmm: Path, feats: Path, text: Path, output: Path, as_set: bool = False
    ) -> Step:
        flags, inputs = self.get_lexicon_arguments()
        command = ["align", *flags, *(["--as-set=true"] if as_set else []), gmm, f"scp:{feats}", text, output]
        outputs = join_paths(output, "ali.scp", "phones.text", *(SET_FILES if as_set else ()))
        return Step(stage, name, command, [*inputs, *join_paths(gmm, *GMM_FILES), feats, text], outputs, "cmd")

    def _plan_features(self) -> Iterator[Step]:
        settings, kind = self.settings, self.settings.spectrum_kind
        set_directories = join_paths(self.data, *self.set_names)
        directories_with_feats = [directory for directory in set_directories if (directory / "feats.scp").exists()]
        uses_existing_feats = self.uses_existing_feats
        for directory in directories_with_feats if self.is_prepared and not uses_existing_feats else ():
            if not (directory / "wav.scp").exists():
                raise UserError(f"{directory}: has no wav.scp, so every set needs a feats.scp, and feature-kind auto")
        command = ["validate-data-dir", *([] if uses_existing_feats else ["--audio"]), self.data]
        inputs = join_all_paths(set_directories, *_DIRECTORY_FILES)
        yield Step(1, "validate", command, inputs + join_paths(self.data, "classes.txt", "score_map.txt"), [])

        spectrum_flags = format_flags(getattr(settings, kind), getattr(RunSettings(), kind))
        for name in self.set_names:
            source, output = self.data / name, self.exp / "feats" / name
            flags = format_flags(settings.features, PostprocessOptions())
            if uses_existing_feats:
                flags += [flag for flag in spectrum_flags if flag.startswith(_FRAMING_FLAGS)]
                inputs = join_paths(source, "feats.scp", "cmvn.scp", "frame_shift", "utt2spk")
            else:
                wav_scp, segments = join_paths(source, "wav.scp", "segments")
                segment_flags = [f"--segments={segments}"] if segments.exists() else []
                command = [f"compute-{kind}", *spectrum_flags, *segment_flags, f"scp:{wav_scp}"]
                raw_feats = self.exp / kind / name / "feats.scp"
                sharding = Sharding(raw_feats.parent, "feats")
                yield Step(1, f"{kind}.{name}", command, [wav_scp, segments], [raw_feats], "cmd", sharding)
                flags.append(f"--computed=scp:{raw_feats}")
                inputs = [raw_feats, source / "utt2spk"]
            inputs += [Path(settings.features.transform)] if settings.features.transform else []
            command = ["finish-feats", *flags, source, output]
            yield Step(1, f"feats.{name}", command, inputs, [output / "feats.scp"], "cmd")

    def _plan_alignments(self) -> Iterator[Step]:
        kaldi_flags = [f"--kaldi-ali-dir={directory}" for directory in self.kaldi_ali_directories]
        kaldi_files = [
            str(path)
            for directory in self.kaldi_ali_directories
            for path in [directory / "final.mdl", *sorted(directory.glob("ali.*.gz"))]
        ]
        labelled_sets = [name for name in self.set_names if name != "unlabelled"]
        flags = [f"--num-classes={self.settings.num_classes}"] if self.settings.num_classes else []
        inputs = [self.data / "classes.txt", *join_all_paths(join_paths(self.data, *labelled_sets), *_LABEL_INPUTS)]
        if self.sets_to_align:
            flags.append(f"--units={self.settings.units}")
            inputs += [self.data / "lexicon.txt", *(self.data / name / "text" for name in self.sets_to_align)]
        command = ["list-classes", *kaldi_flags, *flags, self.data, self.classes_path]
        yield Step(2, "classes", command, inputs, [self.classes_path], sources=kaldi_files)

        gmm, train_feats = join_paths(self.exp, "ali/aligner", "feats/train/feats.scp")
        if self.sets_to_align:
            yield self._plan_aligner_training(2, "aligner", train_feats, self.data / "train/text", gmm)
        for name in labelled_sets:
            source, feats, output = self.data / name, self.exp / "feats" / name / "feats.scp", self.exp / "ali" / name
            if name in self.sets_to_align:
                yield self._plan_forced_alignment(2, f"ali.{name}", gmm, feats, source / "text", output)
                continue
            command = ["make-ali", *kaldi_flags, self.classes_path, source, f"scp:{feats}", output]
            inputs = [self.classes_path, feats, *join_paths(source, *_LABEL_INPUTS)]
            outputs = join_paths(output, "ali.scp", "phones.text")
            yield Step(2, f"ali.{name}", command, inputs, outputs, "cmd", sources=kaldi_files)

    def _plan_sets(self) -> Step:
        inputs = []
        for name in self.set_names:
            inputs += join_paths(self.exp, f"feats/{name}/feats.scp", f"ali/{name}/ali.scp", f"ali/{name}/phones.text")
        # --words has no effect on a dev set with frame labels, so there --methods does not invalidate this step.
        has_dev_labels = not self.kaldi_ali_directories and (
            "dev" not in self.set_names or "dev" in self.sets_to_align or self.has_labels("dev")
        )
        flags = ["--words"] if self.settings.scores_words and not has_dev_labels else []
        return self._create_sets_step(["make-sets", *flags], ["feats", "ali", "sets"], inputs)

    def _create_sets_step(self, command: list[str], directory_names: list[str], inputs: list[Path]) -> Step:
        data_files = ("utt2spk", "utt2uniq", "utt2episode", "text", "feats.scp", *AUDIO_FILES)
        inputs = [*join_all_paths(join_paths(self.data, *self.set_names), *data_files), *inputs]
        outputs = join_all_paths([self.train_directory, *self.evaluation_sets.values()], *SET_FILES)
        channel = getattr(self.settings, self.settings.spectrum_kind).channel
        flags = [f"--channel={channel}"] if channel >= 0 else []
        return Step(3, "sets", [*command, *flags, self.data, *join_paths(self.exp, *directory_names)], inputs, outputs)
