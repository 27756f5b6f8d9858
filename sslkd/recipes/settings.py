"""The settings of an experiment, and their resolution from presets and user values."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sslkd.config import define_setting, merge_mappings, to_flag_name, update_settings
from sslkd.data.options import SAMPLING_UNITS, ArchiveOptions, LabelBudget, PosteriorInputOptions, parse_budget
from sslkd.decode.ctc_options import CtcGraphOptions
from sslkd.decode.options import LatticeOptions, SearchOptions
from sslkd.errors import UserError, prefix_errors
from sslkd.features.options import FbankOptions, MfccOptions, PostprocessOptions
from sslkd.hmm.options import UNITS, FisherOptions, GmmOptions
from sslkd.io.textfile import read_kaldi_config
from sslkd.lm.options import CohortOptions, NgramOptions
from sslkd.methods.options import METHODS, MethodSpec
from sslkd.methods.propagation.options import GraphOptions
from sslkd.methods.selftrain.options import (
    ConfidenceOptions,
    CtcOptions,
    CtcSelectionOptions,
    SelectionOptions,
    SelfTrainingOptions,
)
from sslkd.models.frontends.options import EncoderOptions, StateArchiveOptions
from sslkd.models.options import ARCHITECTURE
from sslkd.recipes.presets import CTC_NETWORK_OVERRIDES, METHOD_NETWORK_OVERRIDES, PRESET_OVERRIDES, PRESET_VARIANTS
from sslkd.training.options import PRESETS, ROLES, SCHEMES, TrainSettings, get_preset_settings
from sslkd.transform.options import HldaOptions

_ENCODINGS = fields(PosteriorInputOptions)[0].metadata["choices"]
_PAPER_TEMPERATURES = ("0.5", "1", "2", "4", "6", "8", "10", "20", "50", "100", "200", "500", "800")
# Each of these settings has no effect without the other.
_PREREQUISITES = {"encoder_layers": "teacher_encoder"}
_PREREQUISITES |= dict.fromkeys(("teacher_encoding", "teacher_priors", "teacher_classes"), "teacher_posteriors")
# Each of these replaces the default teacher.
_TEACHER_SOURCES = ("teacher_encoder", "teacher_posteriors")


@dataclass(frozen=True)
class RunSettings:
    """The top-level settings, which are also flags, and one field for each YAML section."""

    preset: str = define_setting("default", "Training recipe; paper is the published one.", choices=PRESETS)
    budgets: tuple[str, ...] = define_setting(
        ("100",), "Percentages of the labelled training utterances to use, or minutes of them, such as 10m."
    )
    methods: tuple[str, ...] = define_setting(("distill",), "Methods to run.", choices=tuple(METHODS))
    generations: int = define_setting(
        0,
        "Number of teachers, each distilled from the previous one; the best on dev is kept. 0 uses the preset's value.",
        minimum=0,
        maximum=20,
    )
    adapt_speakers: str = define_setting(
        "auto",
        "Give the teacher fMLLR features. auto does so for stage 1's MFCCs, with several default generations.",
        choices=("auto", "true", "false"),
    )
    draw: str = define_setting("utterance", "Unit that is sampled for a budget.", choices=SAMPLING_UNITS)
    seed: int = define_setting(0, "Seed of the budgets and of training.", minimum=0, maximum=2**30)
    repeats: int = define_setting(1, "Run each budget with this many seeds, from --seed up.", minimum=1, maximum=100)
    oracle: str = define_setting(
        "auto",
        "Also train the baseline on all labels. auto does so for several budgets.",
        choices=("auto", "true", "false"),
    )
    temperatures: tuple[str, ...] = define_setting(
        (), "Train a student at each temperature, and keep the best on dev. paper is the paper's 13."
    )
    lambdas: tuple[str, ...] = define_setting((), "Also train a student with each of these hard-label loss weights.")
    schedules: tuple[str, ...] = define_setting(
        (), "Also train a student with each of these learning-rate schemes of the paper.", choices=tuple(SCHEMES)
    )
    smooth_teacher: bool = define_setting(False, "Also train a student on the teacher's posteriors smoothed by pMP.")

    nj: int = define_setting(
        1, "Number of parallel jobs for features, dumps and decoding. Each is multithreaded.", minimum=1, maximum=10000
    )
    cmd: str = define_setting(
        "", "Queue command, with its options: run.pl, queue.pl, slurm.pl or sbatch. Without it, jobs run locally."
    )
    train_cmd: str = define_setting("", "Queue command for training jobs, instead of --cmd.")
    tensorboard: bool = define_setting(False, "Write each network's training curves to EXP/tensorboard.")

    feature_kind: str = define_setting(
        "auto",
        "Feature type. auto uses the existing feats.scp if every set has one, and otherwise MFCCs.",
        choices=("auto", "mfcc", "fbank"),
    )
    mfcc_config: str = define_setting("", "Kaldi option file for MFCCs, such as conf/mfcc.conf.")
    fbank_config: str = define_setting("", "Kaldi option file for filterbanks; implies --feature-kind fbank.")
    units: str = define_setting(
        "auto",
        "Units of the transcripts, if there are no frame labels. auto is words if there is a lexicon.",
        choices=UNITS,
    )
    join: str = define_setting("", "Marker at which morphemes are joined into words before scoring, such as +.")
    num_classes: int = define_setting(0, "Number of classes for integer labels. 0 infers it.", minimum=0)
    kaldi_ali_dir: tuple[str, ...] = define_setting((), "Kaldi alignment directories, whose pdfs become the labels.")
    kaldi_graph_dir: str = define_setting(
        "", "Kaldi graph directory of the same model: decode with Kaldi, and report WER."
    )
    teacher_encoder: str = define_setting(
        "", "Hugging Face name or directory of a pretrained encoder, used as the teacher's frontend."
    )
    encoder_layers: tuple[str, ...] = define_setting(
        (), "Layers of --teacher-encoder to use, counted from 1. By default, the best on dev."
    )
    teacher_posteriors: str = define_setting(
        "", "Rspecifier of an external teacher's output, used instead of training a teacher."
    )
    teacher_encoding: str = define_setting("auto", "Encoding of --teacher-posteriors.", choices=_ENCODINGS)
    teacher_priors: str = define_setting("", "Class priors, if --teacher-posteriors holds log-likelihoods.")
    teacher_classes: str = define_setting("", "Class table of --teacher-posteriors, to check against the corpus's.")

    features: PostprocessOptions = PostprocessOptions()
    mfcc: MfccOptions = MfccOptions()
    fbank: FbankOptions = FbankOptions()
    baseline: TrainSettings = TrainSettings()
    first_pass: TrainSettings = TrainSettings()
    teacher: TrainSettings = TrainSettings()
    generation: TrainSettings = TrainSettings()
    student: TrainSettings = TrainSettings()
    mlp: TrainSettings = TrainSettings()
    sssae: TrainSettings = TrainSettings()
    recogniser: TrainSettings = TrainSettings()
    round: TrainSettings = TrainSettings()
    recogniser_mmi: TrainSettings = TrainSettings()
    round_mmi: TrainSettings = TrainSettings()
    ngram: NgramOptions = NgramOptions()
    search: SearchOptions = SearchOptions()
    selftrain: SelfTrainingOptions = SelfTrainingOptions()
    confidence: ConfidenceOptions = ConfidenceOptions()
    selection: SelectionOptions = SelectionOptions()
    hlda: HldaOptions = HldaOptions()
    cohort: CohortOptions = CohortOptions()
    graph: GraphOptions = GraphOptions()
    gmm: GmmOptions = GmmOptions()
    fisher: FisherOptions = FisherOptions()
    posteriors: ArchiveOptions = ArchiveOptions()
    lattices: LatticeOptions = LatticeOptions()
    ctc: CtcOptions = CtcOptions()
    ctc_encoder: EncoderOptions = EncoderOptions()
    ctc_states: StateArchiveOptions = StateArchiveOptions(speeds=("0.9", "1", "1.1"))
    ctc_fbank: FbankOptions = FbankOptions(num_mel_bins=64, dither=0.0, allow_downsample=True, allow_upsample=True)
    ctc_graph: CtcGraphOptions = CtcGraphOptions()
    ctc_selection: CtcSelectionOptions = CtcSelectionOptions()
    ctc_seed: TrainSettings = TrainSettings()
    ctc_round: TrainSettings = TrainSettings()
    ctc_baseline: TrainSettings = TrainSettings()
    ctc_student: TrainSettings = TrainSettings()

    def __post_init__(self) -> None:
        budgets = set(map(LabelBudget.parse, self.budgets))
        if not budgets or len(budgets) < len(self.budgets):
            raise UserError(f"budgets '{','.join(self.budgets)}': give one or more, each once")
        if len({budget.is_minutes for budget in budgets if not budget.is_full}) > 1:
            raise UserError(f"budgets '{','.join(self.budgets)}': give minutes or percentages; only 100 goes with both")
        self.build_student_variants()
        with prefix_errors("selftrain: audio"):
            audio_percent = parse_budget(self.selftrain.audio)
            if audio_percent < 100 and any(budget.is_minutes or budget.amount >= audio_percent for budget in budgets):
                raise UserError(f"{self.selftrain.audio} must be larger than every budget, in per cent")
        if self.posteriors.output != "posteriors":
            raise UserError(
                "posteriors: the student's targets are posteriors; for log-likelihoods, run dump-posteriors"
            )
        if not self.methods:
            raise UserError("methods: give one or more")
        if self.smooth_teacher and self.teacher_posteriors:
            raise UserError("--smooth-teacher needs a teacher that sslkd trains; run make-graph and propagate on yours")
        teacher_sources = [name for name in _TEACHER_SOURCES if getattr(self, name)]
        if len(teacher_sources) > 1:
            raise UserError(f"give one of {' and '.join(map(to_flag_name, teacher_sources))}")
        if teacher_sources and self.adapt_speakers == "true":
            raise UserError(
                f"--adapt-speakers is for the default teacher; unset it or {to_flag_name(teacher_sources[0])}"
            )
        for name in teacher_sources:
            if methods := self._find_settings_of_unselected_methods().get(name):
                raise UserError(
                    f"{to_flag_name(name)} is used only by {methods}, and --methods is {','.join(self.methods)}; "
                    f"add {methods} to --methods, or unset {to_flag_name(name)}"
                )
        if self.kaldi_graph_dir and not self.kaldi_ali_dir:
            raise UserError("--kaldi-graph-dir needs --kaldi-ali-dir, whose final.mdl the graph was made for")

    @property
    def spectrum_kind(self) -> str:
        """The section that configures feature extraction: mfcc or fbank."""
        return "fbank" if self.feature_kind == "fbank" else "mfcc"

    @property
    def method_specs(self) -> list[MethodSpec]:
        """The registry entries of the selected methods."""
        return [METHODS[name] for name in self.methods]

    @property
    def uses_frame_labels(self) -> bool:
        """Whether a selected method needs stages 1 and 2."""
        return any(spec.uses_frame_labels for spec in self.method_specs)

    @property
    def smallest_budget(self) -> str:
        """The budget whose labelled utterances all the others have too."""
        budgets = {text: LabelBudget.parse(text) for text in self.budgets}
        return min(budgets, key=lambda text: (budgets[text].is_full, budgets[text].amount))

    @property
    def scores_words(self) -> bool:
        """Whether any system is scored by WER."""
        return bool(self.kaldi_graph_dir) or any(spec.decodes_words for spec in self.method_specs)

    @property
    def oracle_method(self) -> str | None:
        """The selected method that is measured against the oracle, if there is one."""
        return next((name for name in self.methods if METHODS[name].reference == "oracle"), None)

    @property
    def has_oracle(self) -> bool:
        """Whether the run trains the oracle."""
        is_requested = self.oracle == "true" or (self.oracle == "auto" and len(self.budgets) > 1)
        return is_requested and self.oracle_method is not None

    def _find_settings_of_unselected_methods(self) -> dict[str, str]:
        """Map each setting that no selected method reads to the methods that do, joined by 'or'."""
        readers = defaultdict(list)
        for method, spec in METHODS.items():
            for name in spec.exclusive_settings:
                readers[name].append(method)
        return {
            name: " or ".join(methods) for name, methods in readers.items() if set(methods).isdisjoint(self.methods)
        }

    def find_unused_settings(self) -> dict[str, str]:
        """Map each top-level setting that is set but has no effect to the option that it requires."""
        unused = {name: f"--methods {method}" for name, method in self._find_settings_of_unselected_methods().items()}
        unused |= {name: to_flag_name(other) for name, other in _PREREQUISITES.items() if not getattr(self, other)}
        # Like a default, --oracle false requests nothing.
        return {
            name: option
            for name, option in unused.items()
            if getattr(self, name) not in (getattr(RunSettings, name), "false")
        }

    def get_network_settings(self, system: str) -> TrainSettings:
        """Return the section that trains `system`, such as `round` for selftrain-round-1."""
        sections = (
            section
            for spec in METHODS.values()
            for pattern, section in spec.network_sections.items()
            if fnmatchcase(system, pattern)
        )
        return getattr(self, next(sections, "baseline"))

    def build_student_variants(self) -> dict[str, TrainSettings]:
        """Map the name of each student variant to its settings, which differ from `student` in one respect."""
        variants: dict[str, TrainSettings] = {}
        temperatures = _PAPER_TEMPERATURES if self.temperatures == ("paper",) else self.temperatures
        sweeps: dict[str, list[tuple[str, dict]]] = {
            "temperatures": [(f"T{text}", {"temperature": text}) for text in temperatures],
            "lambdas": [(f"L{text}", {"hard_weight": text}) for text in self.lambdas],
            "schedules": [(name, SCHEMES[name]) for name in self.schedules],
        }
        for option, sweep in sweeps.items():
            with prefix_errors(option):
                sweep_variants = {name: update_settings(self.student, override) for name, override in sweep}
                if len(set(sweep_variants.values())) < len(sweep):
                    raise UserError("has a duplicate value; give each once")
            variants |= sweep_variants
        return variants


def resolve_settings(values: Mapping[str, Any]) -> RunSettings:
    """Apply the user's `values` on top of the selected preset. The section `train` applies to every network."""
    user_values = merge_mappings(values)
    shared_values = user_values.pop("train", "")
    top_level_values = {name: value for name, value in user_values.items() if name in _TOP_LEVEL_FIELDS}
    settings = update_settings(RunSettings(), top_level_values)
    variants = PRESET_VARIANTS.get(settings.preset, {})
    overrides = next(
        (variants[name] for name in variants if getattr(settings, name)), PRESET_OVERRIDES[settings.preset]
    )
    user_values["generations"] = settings.generations or overrides["generations"]
    defaults = {
        name: update_settings(getattr(settings, name), overrides.get(name, {})) for name in ("graph", "fisher", "hlda")
    }
    method_overrides = METHOD_NETWORK_OVERRIDES | CTC_NETWORK_OVERRIDES
    for section, role in _SECTION_ROLES.items():
        is_method_network = section in method_overrides
        criterion = "ctc" if section in CTC_NETWORK_OVERRIDES else "frame"
        network = get_preset_settings("default" if is_method_network else settings.preset, role, criterion)
        network = update_settings(network, (overrides | method_overrides).get(section, {}))
        section_values = shared_values
        if is_method_network and isinstance(shared_values, Mapping):
            section_values = {key: value for key, value in shared_values.items() if key not in _METHOD_SPECIFIC_KEYS}
        with prefix_errors("train"):
            defaults[section] = update_settings(replace(network, seed=settings.seed), section_values)
    for parent, child in _INHERITING_SECTIONS:
        if isinstance(parent_values := user_values.get(parent), Mapping):
            inherited_values = {key: value for key, value in parent_values.items() if key in _INHERITED_KEYS}
            with prefix_errors(parent):
                defaults[child] = update_settings(defaults[child], inherited_values)
    if isinstance(teacher_values := user_values.get("teacher"), Mapping):
        hardware = {key: value for key, value in teacher_values.items() if key in _HARDWARE_KEYS}
        defaults["first_pass"] = update_settings(defaults["first_pass"], hardware)
    for section, path in (("mfcc", settings.mfcc_config), ("fbank", settings.fbank_config)):
        if path:
            options = read_kaldi_config(Path(path))
            with prefix_errors(path):
                defaults[section] = update_settings(getattr(settings, section), options)
    if "ctc" in settings.methods and (layers := settings.encoder_layers):
        defaults["ctc_encoder"] = replace(settings.ctc_encoder, layers=layers)
    if settings.fbank_config:
        defaults["feature_kind"] = "fbank"
    return update_settings(replace(settings, **defaults), user_values)


_HARDWARE_KEYS = ("device", "precision", "ranks")
_INHERITED_KEYS = (*ARCHITECTURE, *_HARDWARE_KEYS)
# (parent, child): a fair baseline has its student's architecture, and later generations and rounds have the first's.
_INHERITING_SECTIONS = [("student", "baseline"), ("teacher", "generation")]
_INHERITING_SECTIONS += [("ctc_student", "ctc_baseline"), ("ctc_seed", "ctc_round")]
_INHERITING_SECTIONS += [("recogniser", name) for name in ("recogniser_mmi", "round", "round_mmi")]
_SECTION_ROLES = {role: role for role in ROLES} | dict.fromkeys(("mlp", "sssae"), "baseline")
_SECTION_ROLES |= dict.fromkeys(("first_pass", "recogniser", "recogniser_mmi"), "teacher")
_SECTION_ROLES |= dict.fromkeys(("generation", "round", "round_mmi"), "student")
_SECTION_ROLES |= {"ctc_seed": "teacher", "ctc_round": "teacher", "ctc_baseline": "baseline", "ctc_student": "student"}
# These keys define the other methods' networks, so the section `train` does not change them there.
_METHOD_SPECIFIC_KEYS = ("model", "chunk", "reconstruction", "mmi", "temperature", "criterion")
_TOP_LEVEL_FIELDS = {field.name for field in fields(RunSettings) if field.metadata}
