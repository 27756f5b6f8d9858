"""Steps that the word-level methods share: the graph, the seed recogniser, and decoding and scoring a network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sslkd.config import format_flags
from sslkd.data.options import LabelBudget
from sslkd.decode.options import GRAPH_FILES, SearchOptions
from sslkd.errors import UserError
from sslkd.lm.options import NgramOptions
from sslkd.recipes.layout import Layout, join_all_paths, join_paths
from sslkd.recipes.method import Method
from sslkd.workflow.step import Step

SEED_SYSTEM = "selftrain-seed"


def check_word_data(layout: Layout) -> None:
    """Raise UserError if DATA lacks the text or the transcripts that a selected word-level method requires."""
    specs = layout.settings.method_specs
    if not any(spec.decodes_words for spec in specs):
        return
    requires_text = any(spec.requires_lm_text for spec in specs)
    if (requires_text or not layout.user_arpa_path) and not layout.lm_text_path.exists():
        alternative = "" if requires_text else ", or a model as lm.arpa"
        raise UserError(
            f"{layout.lm_text_path}: is missing; word-level methods need text with one sentence per line{alternative}"
        )
    has_labelled_dev_set = layout.has_labels("dev") and "dev" in layout.set_names
    transcripts = join_paths(layout.data, "dev/text", *([] if has_labelled_dev_set else ["train/text"]))
    if not any(path.exists() for path in transcripts):
        raise UserError(f"{transcripts[0]}: is missing; word-level methods need transcripts to tune on")


class WordRecognitionMethod(Method):
    """The base class of the methods that decode words."""

    @property
    def _has_all_labels(self) -> bool:
        return LabelBudget.parse(self.trial.directory.relative_to(self.layout.exp).parts[0]).is_full

    @property
    def _lm_directory(self) -> Path:
        """A budget under 100 has a separate model, whose text has no transcript from outside the budget."""
        return (self.layout.exp if self._has_all_labels else self.trial.directory) / "lm"

    @property
    def _graph_directory(self) -> Path:
        return (self.layout.exp if self.layout.user_arpa_path else self._lm_directory.parent) / "graph"

    @property
    def arpa_path(self) -> Path:
        """The language model: the user's, or else the one that the pipeline trains."""
        return self.layout.user_arpa_path or self._lm_directory / "lm.arpa"

    def _create_lm_step(self, name: str, command: Sequence[object], inputs: Sequence[Path], *outputs: Path) -> Step:
        """Return a stage-4 step. It is named after the trial if `outputs` are in the trial's directory."""
        step = self.create_step(4, name, command, inputs, *outputs)
        return step if outputs[0].is_relative_to(self.trial.directory) else replace(step, name=name)

    def plan_text_filtering(self) -> Step:
        """Return the step whose output is the text that every language model of this trial is trained on."""
        layout, text = self.layout, self.layout.lm_text_path
        set_flags = [("exclude", directory) for directory in layout.evaluation_sets.values()]
        if "unlabelled" in layout.set_names:
            set_flags.append(("exclude", layout.data / "unlabelled"))
        if not self._has_all_labels:
            set_flags += [("train", layout.train_directory), ("labelled", self.trial.directory / "labelled")]
        output = self._lm_directory / text.name.removeprefix("lm_")
        command = ["filter-lm-text", *(f"--{flag}={directory}" for flag, directory in set_flags), text, output]
        inputs = [text, *(directory / "text" for _, directory in set_flags)]
        return self._create_lm_step("lm.text", command, inputs, output)

    def plan_seed_steps(self) -> Iterator[Step]:
        """Yield the steps of the language model, the decoding graph and the seed recogniser."""
        layout, arpa, graph = self.layout, self.arpa_path, self._graph_directory
        if not layout.user_arpa_path:
            text_step = self.plan_text_filtering()
            yield text_step
            command = ["train-lm", *format_flags(self.settings.ngram, NgramOptions()), *text_step.outputs, arpa]
            yield self._create_lm_step("lm", command, text_step.outputs, arpa)
        flags, inputs = layout.get_lexicon_arguments()
        command = ["make-decoding-graph", *flags, arpa, layout.classes_path, graph]
        yield self._create_lm_step("graph", command, [*inputs, arpa], *join_paths(graph, *GRAPH_FILES))
        yield self.plan_training(4, SEED_SYSTEM, "baseline", self.settings.recogniser)
        yield from self.plan_scoring(5, SEED_SYSTEM)

    def _build_decoding_command(self, posteriors: Path) -> tuple[list[object], list[Path]]:
        """Return the decode-words command without its output argument, and its inputs."""
        graph = self._graph_directory
        command = ["decode-words", *format_flags(self.settings.search, SearchOptions()), graph, f"scp:{posteriors}"]
        return command, [*join_paths(graph, *GRAPH_FILES), posteriors]

    def get_evaluation_lattices(self, system: str) -> dict[str, Path]:
        """Map the name of each evaluation set to the scp of the lattices of `system`."""
        return {name: self.trial.directory / f"lattices/{system}.{name}.scp" for name in self.trial.evaluation_sets}

    def get_word_set_arguments(self, lattices: dict[str, Path]) -> tuple[list[str], list[Path]]:
        """Return the flags and the inputs of a command that scores `lattices`, which are keyed by set name."""
        set_directories = {name: self.trial.evaluation_sets[name] for name in lattices}
        flags = [f"--{name}={directory}" for name, directory in set_directories.items()]
        flags += [f"--join={self.settings.join}"] if self.settings.join else []
        flags += [f"--lattices=scp:{path}" for path in lattices.values()]
        return flags, [*join_all_paths(set_directories.values(), "text", "utt2spk", "utt2episode"), *lattices.values()]

    def plan_scoring(self, stage: int, system: str) -> Iterator[Step]:
        """Yield the steps that evaluate `system`, decode the evaluation sets, and compute its WER."""
        directory = self.trial.directory / system
        yield replace(self.plan_evaluation(system), stage=stage)
        for set_name in self.trial.evaluation_sets:
            command, inputs = self._build_decoding_command(directory / f"{set_name}.post.scp")
            yield self.create_table_step(stage, "lattices", f"{system}.{set_name}", command, inputs)
        flags, inputs = self.get_word_set_arguments(self.get_evaluation_lattices(system))
        outputs = join_paths(directory, "wer.json", "scales.json")
        yield self.create_step(stage, f"{system}.wer", ["score-words", *flags, directory], inputs, *outputs)

    def plan_transcription(self, stage: int, name: str, system: str, directory: Path) -> tuple[Step, Step]:
        """Return the steps that dump the posteriors of `system` for `directory`/audio, and decode them."""
        feats = directory / "audio/feats.scp"
        dump_step = self.plan_posterior_dump(stage, f"{name}.post", system, feats, directory / "post")
        command, inputs = self._build_decoding_command(dump_step.outputs[0])
        return dump_step, self.create_sharded_step(stage, f"{name}.lat", command, inputs, directory / "lat", "lat")
