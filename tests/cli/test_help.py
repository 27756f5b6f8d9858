"""The output of `sslkd --help`."""

import inspect
from itertools import chain

from sslkd.cli.command_groups import COMMAND_GROUPS
from sslkd.cli.main import sslkd

VISIBLE_COMMANDS = {name: command for name, command in sslkd.commands.items() if not command.hidden}


def test_every_command_is_in_exactly_one_group():
    assert sorted(chain(*COMMAND_GROUPS.values())) == sorted(VISIBLE_COMMANDS)


def test_every_summary_is_complete_on_one_line_of_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = [line.split() for line in cli("--help").out.splitlines()]
    summaries = {name: inspect.cleandoc(command.help).split("\n\n")[0] for name, command in VISIBLE_COMMANDS.items()}
    assert [name for name, summary in summaries.items() if [name, *summary.split()] not in lines] == []
    assert all(summary.endswith(".") for summary in summaries.values())


def test_help_starts_with_the_newcomers_commands(cli):
    first_section = cli("--help").out.split("Options:")[1].split("\n\n")[1]
    assert [line.split()[0] for line in first_section.splitlines()[:3]] == ["Getting", "demo", "prepare-folder"]


def test_command_help_names_its_stages(cli):
    assert "Stages of 'sslkd run' that use it: 4, 6" in cli("train", "--help").out
    assert "Stages of" not in cli("copy-feats", "--help").out
    assert "6 train the student" in cli("run", "--help").out
