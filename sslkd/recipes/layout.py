"""The directory layout of an experiment."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sslkd.data.datadir import LABEL_FILES, find_sets
from sslkd.data.options import LabelBudget
from sslkd.recipes.settings import RunSettings

EVALUATION_FILES = ("feats.scp", "ali.scp", "phones.text", "utt2spk")
AUDIO_FILES = ("wav.scp", "segments", "utt2channel")
SET_FILES = (
    *EVALUATION_FILES,
    *AUDIO_FILES,
    "text",
    "spk2utt",
    "utt2dur",
    "untranscribed",
    "utt2uniq",
    "utt2episode",
    "summary.json",
)


def join_paths(directory: Path, *names: str) -> list[Path]:
    """Return the paths of the files `names` in `directory`."""
    return [directory / name for name in names]


def join_all_paths(directories: Iterable[Path], *names: str) -> list[Path]:
    """Return the paths of the files `names` in each of `directories`."""
    return [directory / name for directory in directories for name in names]


class Trial(NamedTuple):
    """One random sample of one label budget, and the directory of the systems that are trained on it."""

    name: str
    directory: Path
    seed: int
    labelled_directory: Path
    evaluation_sets: dict[str, Path]

    @property
    def set_flags(self) -> list[str]:
        """The flags --dev and, if there is a test set, --test."""
        return [f"--{name}={path}" for name, path in self.evaluation_sets.items()]


class Layout:
    """The paths of an experiment. They depend only on which files DATA has, so planning needs no step to have run."""

    def __init__(
        self, data: Path, exp: Path, settings: RunSettings, is_prepared: bool = True, is_transcribed: bool = False
    ) -> None:
        """Unless `is_prepared`, DATA does not exist yet, and `is_transcribed` means that it will have no labels."""
        self.data, self.exp, self.settings, self.is_prepared = data, exp, settings, is_prepared
        self.set_names = list(find_sets(data)) if is_prepared else ["train", "dev", "test"]
        self.train_directory = exp / "sets/train"
        self.dev_directory = exp / "sets/dev"
        self.evaluation_sets = {"dev": self.dev_directory}
        if "test" in self.set_names:
            self.evaluation_sets["test"] = exp / "sets/test"
        self.classes_path = exp / "ali/classes.txt"
        self.score_map_path = data / "score_map.txt"
        self.kaldi_ali_directories = [Path(path).absolute() for path in settings.kaldi_ali_dir]
        self.sets_to_align = [
            name
            for name in self.set_names
            if settings.uses_frame_labels and name != "unlabelled" and (is_transcribed or self._needs_alignment(name))
        ]
        """The sets whose frame labels come from forced alignment of their transcripts."""

    @property
    def full_budget(self) -> str | None:
        """The budget of 100, as the user spelled it, if it is selected."""
        return next((budget for budget in self.settings.budgets if LabelBudget.parse(budget).is_full), None)

    @property
    def uses_existing_feats(self) -> bool:
        """Whether stage 1 takes each set's feats.scp, instead of computing features."""
        paths = join_all_paths(join_paths(self.data, *self.set_names), "feats.scp")
        return self.settings.feature_kind == "auto" and all(path.exists() for path in paths)

    @property
    def user_arpa_path(self) -> Path | None:
        """The language model in DATA, if there is one."""
        return next((path for path in join_paths(self.data, "lm.arpa", "lm.arpa.gz") if path.exists()), None)

    @property
    def lm_text_path(self) -> Path:
        """The language model's training text in DATA, which may be missing."""
        uncompressed, compressed = join_paths(self.data, "lm_text.txt", "lm_text.txt.gz")
        return compressed if compressed.exists() and not uncompressed.exists() else uncompressed

    def get_lexicon_arguments(self) -> tuple[list[str], list[Path]]:
        """Return the flags and the inputs of a command that maps transcripts to classes."""
        flags = [f"--data={self.data}", f"--units={self.settings.units}"]
        return flags, [self.data / "lexicon.txt", self.classes_path]

    def has_labels(self, set_name: str) -> bool:
        """Return whether the set has frame labels, in DATA or in --kaldi-ali-dir."""
        label_paths = join_paths(self.data / set_name, *LABEL_FILES)
        return bool(self.kaldi_ali_directories) or any(path.exists() for path in label_paths)

    def _needs_alignment(self, set_name: str) -> bool:
        return all((self.data / name / "text").exists() and not self.has_labels(name) for name in ("train", set_name))

    def create_trial(self, budget: str, repeat_index: int = 0) -> Trial:
        """Return the trial in EXP/BUDGET or, for later repeats, in EXP/BUDGET/seed-N."""
        seed = self.settings.seed + repeat_index
        parts = [budget, f"seed-{seed}"] if repeat_index else [budget]
        name, directory = ".".join(parts), self.exp.joinpath(*parts)
        if not self.sets_to_align or LabelBudget.parse(budget).is_full:
            return Trial(name, directory, seed, directory / "labelled", self.evaluation_sets)
        # Stage 2's aligner has seen transcripts from outside this budget, so its labels may only score the test set.
        realigned_sets = {} if self.has_labels("dev") else {"dev": directory / "aligned/dev"}
        return Trial(name, directory, seed, directory / "aligned/labelled", self.evaluation_sets | realigned_sets)
