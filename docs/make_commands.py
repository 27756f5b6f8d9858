"""Prints the command reference: python docs/make_commands.py > docs/commands.md"""

from collections.abc import Iterator

import click

from sslkd.cli.command_groups import COMMAND_GROUPS, get_summary
from sslkd.cli.main import sslkd


def generate_reference() -> Iterator[str]:
    """Yield the Markdown blocks of the page: an index, and then each command's help, both by group."""
    yield "# Commands\n\nEach is `sslkd NAME`, and `bin/sslkd-NAME`. `make docs` writes this page from their help.\n"
    yield "| Group | Command | Summary |\n|---|---|---|"
    for title, names in COMMAND_GROUPS.items():
        for index, name in enumerate(names):
            yield f"| {'' if index else title} | [`{name}`](#{name}) | {get_summary(sslkd.commands[name])} |"
    for title, names in COMMAND_GROUPS.items():
        yield f"\n## {title}"
        for name in names:
            command = sslkd.commands[name]
            context = click.Context(command, info_name=f"sslkd {name}", terminal_width=120, help_option_names=[])
            yield f"\n### {name}\n\n```text\n{command.get_help(context)}\n```"


if __name__ == "__main__":
    print("\n".join(generate_reference()))
