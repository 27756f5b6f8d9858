"""Rendering of tables as plain text, Markdown and HTML. Any string may be user input, so markup is escaped."""

import base64
import html
import re
from collections.abc import Sequence

from sslkd.report.tables import ReportTable

_STYLESHEET = (
    "body{font:15px/1.4 system-ui,sans-serif;margin:2rem auto;max-width:84rem;padding:0 1rem}"
    "table{border-collapse:collapse;font-variant-numeric:tabular-nums;display:block;overflow-x:auto}"
    "td,th{padding:.3rem .7rem;text-align:left;border-bottom:1px solid #ccc;white-space:nowrap}"
    "td[dir]{white-space:normal;text-align:start}"
    "p{margin:.4rem 0}h2{margin-top:2rem}img{max-width:100%}"
)
_MAX_UNWRAPPED_LENGTH = 60


def render_text(table: ReportTable) -> str:
    """Render `table` as left-aligned columns, followed by its notes."""
    rows = [table.header, *table.body]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([*lines, "", *table.notes])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", text)


def render_markdown(title: str, tables: Sequence[ReportTable]) -> str:
    """Render `tables` as a Markdown document."""
    blocks = [f"# {_escape_markdown(title)}"]
    for heading, header, body, notes in tables:
        rows = [header, ["---"] * len(header), *body]
        lines = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
        blocks += [f"## {_escape_markdown(heading)}", "\n".join(lines), *map(_escape_markdown, notes)]
    return "\n\n".join(blocks)


def _render_elements(tag: str, *texts: str) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _render_cell(text: str) -> str:
    """A long cell is running text: it wraps, and takes the direction of its script."""
    return f"<td{' dir=auto' if len(text) > _MAX_UNWRAPPED_LENGTH else ''}>{html.escape(text)}</td>"


def render_html(title: str, tables: Sequence[ReportTable], figures: Sequence[tuple[str, bytes]]) -> str:
    """Render `tables` and `figures`, which are (caption, SVG document) pairs, as a self-contained HTML page."""
    head = f'<meta charset="utf-8">{_render_elements("title", title)}<style>{_STYLESHEET}</style>'
    lines = [f'<!doctype html>\n<html lang="en">{head}', _render_elements("h1", title)]
    for heading, header, body, notes in tables:
        rows = [_render_elements("th", *header), *("".join(map(_render_cell, row)) for row in body)]
        lines += [_render_elements("h2", heading), "<table>"]
        lines += [f"<tr>{row}</tr>" for row in rows]
        lines += ["</table>", _render_elements("p", *notes)]
    for caption, svg in figures:
        data_url = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        lines += [_render_elements("h2", caption), f'<img alt="{html.escape(caption)}" src="{data_url}">']
    return "\n".join([*lines, "</html>"])
