"""Generates egs/*/run.sh and the stage table of docs/pipeline.md from `STAGES`: python docs/make_recipes.py"""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from sslkd.recipes.stage_table import LAST_STAGE, STAGES

ROOT = Path(__file__).parents[1]
# The title and the corpus options of each recipe, by its directory under egs/.
RECIPES = {
    "timit": ("TIMIT", "--timit DIR"),
    "librispeech": ("LibriSpeech", "--librispeech DIR [--download]"),
    "iban": ("Iban", "--iban DIR"),
}
SCRIPT_HEADER = """\
#!/usr/bin/env bash
# The {title} recipe. It takes every option of 'sslkd run'; --dry-run prints the commands of each stage.
# Settings are in conf/, queues in cmd.sh, and the environment in path.sh.
#
# 'make docs' generates this file. To add your own commands between the stages, edit a copy of it in this directory.
# They can use $data, $exp and sslkd.
# shellcheck disable=SC2086 # $stage and $stop_stage are integers

if [ $# -eq 0 ]; then
  echo "usage: $0 {corpus_options} [--exp exp/{corpus}] [--stage N] [--stop-stage N] [options of 'sslkd run']" >&2
  exit 2
fi

recipe_directory=$(dirname "$(readlink -f "$0")")
# shellcheck source=egs/common.sh
. "$recipe_directory/../common.sh"

stage=0
stop_stage={last_stage}
exp=exp/{corpus}
parse_options "$@"
"""
STAGE_BLOCK = """
if [ $stage -le {number} ] && [ $stop_stage -ge {number} ]; then
{comment}
  run_stage {number}
fi
"""
TABLE_HEADER = "| Stage | Commands | Writes, under `EXP` |\n|---|---|---|\n"


def generate_script(corpus: str) -> str:
    """Return the text of egs/`corpus`/run.sh."""
    title, corpus_options = RECIPES[corpus]
    script = SCRIPT_HEADER.format(title=title, corpus=corpus, corpus_options=corpus_options, last_stage=LAST_STAGE)
    for number, stage in enumerate(STAGES):
        commands = stage.commands if number else [f"prepare-{corpus}"]
        paragraphs = [
            f"Stage {number}: {stage.title}",
            stage.description,
            f"Commands: {', '.join(commands)}",
            f"Outputs in $exp: {', '.join(stage.outputs)}",
        ]
        lines = [f"  # {line}" for paragraph in paragraphs for line in textwrap.wrap(paragraph, 116)]
        script += STAGE_BLOCK.format(number=number, comment="\n".join(lines))
    return script


def format_code_list(names: Iterable[str]) -> str:
    """Format `names` as comma-separated Markdown code spans."""
    return ", ".join(f"`{name}`" for name in names)


def update_stage_table(page: str) -> str:
    """Return the Markdown `page` with the rows of its stage table regenerated."""
    rows = "".join(
        f"| {number} {stage.title} | {format_code_list(stage.commands)} | {format_code_list(stage.outputs)} |\n"
        for number, stage in enumerate(STAGES)
    )
    before, after = page.split(TABLE_HEADER)
    return before + TABLE_HEADER + rows + re.sub(r"\A(\|.*\n)*", "", after)


def generate_files() -> dict[Path, str]:
    """Return the expected text of each generated file."""
    scripts = {ROOT / "egs" / corpus / "run.sh": generate_script(corpus) for corpus in RECIPES}
    page = ROOT / "docs/pipeline.md"
    return scripts | {page: update_stage_table(page.read_text())}


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text)
