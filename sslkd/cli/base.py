"""Shared by all commands: Kaldi's option syntax, options generated from settings classes, and common options."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sslkd.config import build_layered_settings, format_value, load_yaml, to_flag_name, update_settings
from sslkd.data.options import PosteriorInputOptions
from sslkd.decode.options import Scales
from sslkd.hmm.options import UNITS
from sslkd.recipes.stage_table import STAGES
from sslkd.training.options import TrainSettings

if TYPE_CHECKING:
    from sslkd.data.classes import ClassTable
    from sslkd.data.lexicon import Lexicon
    from sslkd.data.posteriors import PosteriorReader

    ClassTables = dict[str, ClassTable | None]

log = logging.getLogger(__name__)

S = TypeVar("S")
Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)
_METAVARS = {bool: "true|false", int: "N", float: "X", str: "TEXT", tuple: "A,B"}


class KaldiStyleCommand(click.Command):
    """Accepts --name value, --name=value and --name_x, and a boolean option with or without true or false."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """Normalise each known option to its canonical name and a separate value, and then parse."""
        options = {name: option for option in self.params if isinstance(option, click.Option) for name in option.opts}
        stack, normalised = arguments[::-1], []
        while stack and stack[-1] != "--":
            argument = stack.pop()
            name, separator, value = argument.partition("=")
            option = options.get(name.replace("_", "-").lower()) if argument.startswith("--") else None
            if option is None:
                normalised.append(argument)
            elif separator:
                normalised += [option.opts[0], value]
            elif option.type is click.BOOL:
                has_value = stack and stack[-1].lower() in ("true", "false")
                normalised += [option.opts[0], stack.pop() if has_value else "true"]
            else:
                normalised += [option.opts[0], *stack[-1:]]
                del stack[-1:]
        return super().parse_args(context, normalised + stack[::-1])


class SettingOption(click.Option):
    """An option generated from a field of a settings class. Its value is None unless the user specifies it."""

    def __init__(self, *arguments: Any, field_default: object, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.field_default = field_default


def define_command(name: str, example: str, epilog: str = "") -> Decorator:
    """Create the command `name`. Its help ends with `epilog`, its stages, and a call with the arguments `example`."""
    stages = ", ".join(str(number) for number, stage in enumerate(STAGES) if name in stage.commands)
    paragraphs = [epilog, stages and f"Stages of 'sslkd run' that use it: {stages}"]
    paragraphs.append(f"\b\nExample:\n  sslkd {name} {example}")
    return click.command(name, cls=KaldiStyleCommand, epilog="\n\n".join(filter(None, paragraphs)))


def make_boolean_option(name: str, help: str, default: bool | None = False) -> Decorator:
    """Create an option that takes true or false, and means true without a value."""
    return click.option(name, type=click.BOOL, default=default, metavar=_METAVARS[bool], help=help)


def combine_options(*decorators: Decorator) -> Decorator:
    """Compose `decorators` into one, in the order in which they would be written above a function."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def make_settings_options(settings: Any, show_defaults: bool = True, only: Iterable[str] | None = None) -> Decorator:
    """Create an option for each non-section field of `settings`, or for the fields in `only`. Its default is None."""
    decorators = []
    for field in dataclasses.fields(settings):
        if not field.metadata or (only is not None and field.name not in only):
            continue
        value_type, help = type(field.default), field.metadata["help"]
        default_text = format_value(field.default)
        if show_defaults and default_text:
            help += f"  [default: {default_text.removesuffix('.0')}]"
        metavar = "|".join(field.metadata["choices"]) or _METAVARS[value_type]
        keywords: dict[str, Any] = {"type": click.BOOL if value_type is bool else str, "metavar": metavar, "help": help}
        # A list option may be repeated, as --kaldi-ali-dir and --layer may be in the individual commands.
        keywords |= {"multiple": True, "callback": _join_values} if field.default == () else {}
        decorators.append(
            click.option(to_flag_name(field.name), cls=SettingOption, field_default=field.default, **keywords)
        )
    return combine_options(*decorators)


def _join_values(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


def select_explicit_flags(settings: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the `flags` that the user specified and that are fields of `settings`."""
    names = {field.name for field in dataclasses.fields(settings)}
    return {name: value for name, value in flags.items() if name in names and value is not None}


def apply_flags(settings: S, flags: dict[str, Any]) -> S:
    """Return `settings` updated from the explicit flags."""
    return update_settings(settings, select_explicit_flags(settings, flags))


def get_device_name(flags: dict[str, Any]) -> str:
    """Return the validated value of --device, or its default."""
    return apply_flags(TrainSettings(), {"device": flags["device"]}).device


def make_config_option(help: str) -> Decorator:
    """Create the repeatable --config option, whose `help` says what a file contains."""
    return click.option(
        "--config", type=PATH, multiple=True, help=f"{help} May be repeated: later files and flags override."
    )


def load_config_files(
    paths: Sequence[Path], load_file: Callable[[Path], Mapping[str, Any]] = load_yaml
) -> dict[Path, Mapping[str, Any]]:
    """Load the non-empty files in order of precedence. A repeated path counts at its last position."""
    unique_paths = reversed(dict.fromkeys(reversed(paths)))
    return {path: values for path in unique_paths if (values := load_file(path))}


def apply_config_and_flags(
    settings: S, flags: dict[str, Any], load_file: Callable[[Path], Mapping[str, Any]] = load_yaml
) -> S:
    """Return `settings` updated from the --config files, and then from the explicit flags."""
    files = load_config_files(flags["config"], load_file)
    return build_layered_settings(partial(update_settings, settings), files, select_explicit_flags(settings, flags))


def filter_frame_labelled_dev(dev: Path | None) -> Path | None:
    """Return `dev`, or None if it has only transcripts. Stage 3 keeps such a set for word decoding."""
    return None if dev and (dev / "text").exists() and not (dev / "ali.scp").exists() else dev


def get_evaluation_sets(flags: dict[str, Any]) -> dict[str, Path]:
    """Return the directories that --dev and --test specify, by set name."""
    return {name: flags[name] for name in ("dev", "test") if flags[name]}


def load_class_options(flags: dict[str, Any]) -> "ClassTables":
    """Return the class tables that --classes and --num-classes specify, by source."""
    from sslkd.data.classes import load_class_tables

    return load_class_tables(flags["classes"], flags["num_classes"])


def open_posteriors(
    rspecifier: str, flags: dict[str, Any], class_tables: "ClassTables | None" = None, allow_ctc: bool = False
) -> "PosteriorReader":
    """Open posteriors whose classes have to match `class_tables`, or by default those that `flags` specify."""
    from sslkd.data.posteriors import PosteriorReader

    class_tables = class_tables or load_class_options(flags)
    reader = PosteriorReader(rspecifier, apply_flags(PosteriorInputOptions(), flags), class_tables)
    if not allow_ctc:
        reader.check_frame_level()
    return reader


def load_lexicon(flags: dict[str, Any]) -> "Lexicon":
    """Load the lexicon that --data and --units specify."""
    from sslkd.data.lexicon import Lexicon

    return Lexicon.from_corpus(flags["data"], flags["units"])


device_option = make_settings_options(TrainSettings, only=["device"])
shard_option = click.option("--shard", default="1/1", metavar="JOB/N", help="Process only shard JOB of N.")
classes_options = combine_options(
    click.option("--classes", type=PATH, help="Class table of 'symbol column' lines, for archives that have none."),
    click.option("--num-classes", type=int, metavar="N", help="Number of classes, if they have no names."),
)
score_map_option = click.option("--score-map", type=PATH, help="Folds classes for scoring: 'symbol folded' lines.")
evaluation_set_options = combine_options(
    click.option("--dev", type=PATH, required=True, help="Directory of the tuning set, from make-sets."),
    click.option("--test", type=PATH, help="Directory of the test set."),
)
lexicon_options = combine_options(
    click.option("--data", type=PATH, default=".", help="Directory that contains lexicon.txt and train/text."),
    click.option("--units", type=click.Choice(UNITS), default="auto", help="Unit of the transcripts' tokens."),
)
join_option = click.option(
    "--join", default="", metavar="MARK", help="Before scoring, join morphemes such as al+ ktab."
)
lattices_option = click.option(
    "--lattices",
    metavar="RSPECIFIER",
    multiple=True,
    required=True,
    help="Lattices of the dev and test sets. May be repeated.",
)
scales_options = combine_options(
    make_config_option("The scales that score-words tuned."),
    make_settings_options(Scales),
)
download_options = combine_options(
    make_boolean_option(
        "--download", "Download mini-LibriSpeech and its lexicon into the LibriSpeech directory, if they are missing."
    ),
    click.option(
        "--mirror", default="https://www.openslr.org/resources", metavar="URL", show_default=True, help="Download URL."
    ),
)
