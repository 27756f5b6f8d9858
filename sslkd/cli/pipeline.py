"""Commands that run the whole pipeline."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from sslkd.cli.base import (
    PATH,
    SettingOption,
    combine_options,
    define_command,
    download_options,
    load_config_files,
    make_boolean_option,
    make_config_option,
    make_settings_options,
    select_explicit_flags,
)
from sslkd.config import build_layered_settings, merge_mappings, parse_assignment, to_flag_name
from sslkd.recipes.presets import DEMO_OVERRIDES, WORD_DEMO_BUDGET
from sslkd.recipes.settings import RunSettings, resolve_settings
from sslkd.recipes.stage_table import LAST_STAGE, STAGES

if TYPE_CHECKING:
    from sslkd.recipes.stages import CorpusPreparation

log = logging.getLogger(__name__)

_WORDS_HINT = "These models recognise phones or letters. From the same transcripts, --methods ctc gives words."
_STAGE = click.IntRange(0, LAST_STAGE)
_STAGE_LIST = "\b\nStages:" + "".join(f"\n  {number} {stage.title}" for number, stage in enumerate(STAGES))
_run_options = combine_options(
    click.option("--stage", type=_STAGE, default=0, metavar="N", help="First stage to run."),
    click.option("--stop-stage", type=_STAGE, default=LAST_STAGE, metavar="N", help="Last stage to run."),
    make_boolean_option("--dry-run", "Print the stages' commands without running them."),
    make_config_option("YAML file of settings."),
    click.option(
        "--set", "assignments", multiple=True, metavar="NAME=VALUE", help="One setting, such as student.hidden=128."
    ),
)


def _resolve_run_settings(flags: dict[str, Any], defaults: dict[str, Any]) -> RunSettings:
    files = load_config_files(flags["config"])
    overrides = merge_mappings(*map(parse_assignment, flags["assignments"]), select_explicit_flags(RunSettings, flags))
    return build_layered_settings(lambda values: resolve_settings(merge_mappings(defaults, values)), files, overrides)


def _get_command_defaults(command_name: str) -> dict[str, object]:
    """Return the default of each option of `command_name`, for the steps' stamps."""
    program = cast(click.Group, click.get_current_context().find_root().command)
    parameters = program.commands[command_name].params
    defaults = {
        option.opts[0]: option.field_default if isinstance(option, SettingOption) else option.default
        for option in parameters
    }
    return {name: value for name, value in defaults.items() if isinstance(value, str | int | float | tuple)}


def _run_experiment(
    data: Path, exp: Path, settings: RunSettings, corpus: "CorpusPreparation | None", flags: dict[str, Any]
) -> None:
    from sslkd.io.textfile import read_json
    from sslkd.recipes.experiment import Experiment

    for name, requirement in settings.find_unused_settings().items():
        log.warning("%s has no effect without %s", to_flag_name(name), requirement)
    stages = range(flags["stage"], flags["stop_stage"] + 1)
    experiment = Experiment(data, exp, settings, corpus, stages, _get_command_defaults)
    if flags["dry_run"]:
        click.echo("\n".join(experiment.format_script()))
        return
    has_default_methods = flags["methods"] is None and settings.methods == RunSettings.methods
    hints = [_WORDS_HINT] if has_default_methods and experiment.aligns_word_transcripts else []
    for hint in hints:
        log.info("%s", hint)
    experiment.run()
    if flags["stop_stage"] == LAST_STAGE:
        from sslkd.report import rendering, runs, selftraining, tables, transcripts

        rows = read_json(exp / "results.json")
        report_tables = [
            runs.build_differences_table(exp),
            tables.build_variant_table(rows),
            tables.build_seed_table(rows),
        ]
        report_tables += transcripts.build_ctc_tables(rows)
        report_tables += [selftraining.build_round_table(rows), tables.build_score_table(rows)]
        click.echo("\n\n".join(rendering.render_text(table) for table in report_tables if table.body))
        if usage_lines := hints + experiment.format_usage():
            click.echo("\n".join(["", *usage_lines]))


@define_command("run", "--data data --exp exp --budgets 1,10", epilog=_STAGE_LIST)
@click.option("--data", type=PATH, help="Contains train, and optionally dev, test, unlabelled.  [default: EXP/data]")
@click.option("--exp", type=PATH, required=True, help="Experiment directory, for all outputs.")
@click.option("--timit", type=PATH, help="Stage 0: prepare DATA from this copy of TIMIT.")
@make_boolean_option("--allow-partial", "Accept an incomplete copy of TIMIT.")
@click.option("--librispeech", type=PATH, help="Stage 0: prepare DATA from this copy of LibriSpeech.")
@download_options
@click.option("--iban", type=PATH, help="Stage 0: prepare DATA from this copy of the Iban corpus.")
@_run_options
@make_settings_options(RunSettings)
def run_pipeline(data: Path | None, exp: Path, timit: Path | None, allow_partial: bool, **flags: Any) -> None:
    """Run the whole pipeline, from audio to a scored student.

    For words from plain transcripts, give --methods ctc. Steps that are up to date are skipped.
    """
    from sslkd.recipes.stages import CorpusPreparation

    settings, corpus = _resolve_run_settings(flags, {}), None
    if timit:
        partial_flags = ["--allow-partial"] if allow_partial else []
        corpus = CorpusPreparation(
            ["prepare-timit", *partial_flags, f"--preset={settings.preset}", timit.absolute()], [timit.absolute()]
        )
    if librispeech := flags["librispeech"]:
        if timit:
            raise click.UsageError("give one of --timit and --librispeech")
        download_flags = ["--download=true", f"--mirror={flags['mirror']}"] if flags["download"] else []
        corpus = CorpusPreparation(
            ["prepare-librispeech", *download_flags, librispeech.absolute()], [librispeech.absolute()], transcribed=True
        )
    if iban := flags["iban"]:
        if corpus:
            raise click.UsageError("give one of --timit, --librispeech and --iban")
        corpus = CorpusPreparation(["prepare-iban", iban.absolute()], [iban.absolute()], transcribed=True)
    _run_experiment(data or exp / "data", exp, settings, corpus, flags)


@define_command("demo", "exp/demo")
@click.argument("exp", type=PATH)
@_run_options
@make_settings_options(RunSettings, show_defaults=False, only=("budgets", "methods", "seed", "nj", "cmd"))
def run_demo(exp: Path, **flags: Any) -> None:
    """Run the pipeline on synthetic speech.

    It needs no corpus and no download, and can run every method. With --methods ctc, the speech has only transcripts.
    """
    from sslkd.recipes.stages import CorpusPreparation

    settings, corpus = _resolve_run_settings(flags, DEMO_OVERRIDES), CorpusPreparation(["prepare-demo"])
    if not settings.uses_frame_labels:
        settings = _resolve_run_settings(flags, DEMO_OVERRIDES | {"budgets": WORD_DEMO_BUDGET})
        corpus = CorpusPreparation(["prepare-demo", "--words=true"], transcribed=True)
    _run_experiment(exp / "data", exp, settings, corpus, flags)
    if not flags["dry_run"] and flags["stop_stage"] == LAST_STAGE:
        click.echo("This speech is synthetic: the figures say nothing about real speech.")
