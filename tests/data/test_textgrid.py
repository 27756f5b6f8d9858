"""TextGrid files in each of Praat's text formats, and the normalisation of their tiers."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslkd.data.textgrid import TextGrid, read_textgrid, write_textgrid
from sslkd.data.tiers import Tier
from sslkd.errors import UserError

SYNTAX_FRAGMENTS = [
    '"',
    "!",
    "\n",
    " ",
    "item [1]:",
    "xmin = 2",
    "<exists>",
    '"IntervalTier"',
    "-1",
    "ʃ",
    "e\u0301",
    "\U0001d11e",
]
TEXTS = st.lists(st.sampled_from(SYNTAX_FRAGMENTS), max_size=4).map("".join)
TIMES = st.floats(-10, 1e5)
POINTS = st.lists(st.tuples(TIMES, TEXTS).map(lambda point: (point[0], *point)), max_size=3)
TIERS = st.one_of(
    st.builds(Tier, TEXTS, TIMES, TIMES, st.lists(st.tuples(TIMES, TIMES, TEXTS), max_size=3), st.just(True)),
    st.builds(Tier, TEXTS, TIMES, TIMES, POINTS, st.just(False)),
)
GRIDS = st.builds(TextGrid, TIMES, TIMES, st.lists(TIERS, max_size=3))
HEADER = 'File type = "ooTextFile"\nObject class = "TextGrid"\n0 2 <exists> 1\n"IntervalTier" "phones" 0 2\n'


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("textgrid") / "a.TextGrid"


def quote_text(text):
    return '"' + text.replace('"', '""') + '"'


def format_grid(grid, is_chronological):
    """Format `grid` in the short or the chronological format, independently of the writer."""
    headers, bodies = [], []
    for number, tier in enumerate(grid.tiers, 1):
        tier_class = "IntervalTier" if tier.is_interval_tier else "TextTier"
        headers.append(f'"{tier_class}" {quote_text(tier.name)} {tier.start} {tier.end}')
        prefix = f'! tier "{number}"\n{number} ' if is_chronological else ""
        bodies.append(
            [
                f"{prefix}{start} {end if tier.is_interval_tier else ''}\n{quote_text(text)}"
                for start, end, text in tier.entries
            ]
        )
    if is_chronological:
        lines = ['"Praat chronological TextGrid text file"', f"{grid.start} {grid.end} ! Time domain.", len(headers)]
        lines += [*headers, *(line for body in bodies for line in body)]
    else:
        lines = ['File type = "ooTextFile short"', '"TextGrid"', grid.start, grid.end, "<exists>", len(headers)]
        lines += [line for header, body in zip(headers, bodies, strict=True) for line in (header, len(body), *body)]
    return "\n".join(map(str, lines))


@settings(max_examples=60)
@given(
    GRIDS, st.booleans(), st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_every_format_round_trips(path, grid, is_chronological, encoding, newline):
    path.write_text("\ufeff" + format_grid(grid, is_chronological), encoding, newline=newline)
    assert read_textgrid(path) == grid
    write_textgrid(path, {}, 1.0, grid)
    assert read_textgrid(path) == grid


@settings(max_examples=60)
@given(GRIDS, st.data())
def test_truncated_file_is_rejected(path, grid, data):
    write_textgrid(path, {"phones": [(0, 1, "a")]}, 1.0, grid)
    text = path.read_text()
    path.write_text(text[: data.draw(st.integers(0, text.rindex("text = ")))])
    with pytest.raises(UserError, match=r"a\.TextGrid"):
        read_textgrid(path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('1\n0 1,5 "a"', "line 6: expected a time in seconds, such as 1.25, found '1,5"),
        ('1\n0 1e999 "a"', "line 6: expected a time"),
        ('1\n0 2 "say "no""', "line 6: expected a string"),
        ('2\n0 2 "a"', "truncated"),
    ],
)
def test_syntax_error_names_the_cause(path, body, expected):
    path.write_text(HEADER + body)
    with pytest.raises(UserError, match=expected):
        read_textgrid(path)


def test_intervals_beyond_the_declared_count_are_read(path):
    path.write_text(HEADER + 'size=1 xmin=0 xmax=1 text="a" intervals [ 2 ] 1 2 "b"')
    assert read_textgrid(path).tiers[0].entries == [(0, 1, "a"), (1, 2, "b")]


def test_new_tier_partitions_the_domain_under_an_unused_name(path):
    base = TextGrid(-1.0, 3.0, [Tier("phones", -1.0, 3.0, [(-1.0, 3.0, " x ")])] * 2)
    write_textgrid(path, {"phones": [(0.5, 1, "a"), (2, 2.5, "b")]}, 2.5, base)
    entries = [(-1, 0.5, ""), (0.5, 1, "a"), (1, 2, ""), (2, 2.5, "b"), (2.5, 3, "")]
    assert read_textgrid(path).tiers == [*base.tiers, Tier("phones 2", -1, 3, entries)]


def test_normalization_clips_trims_and_composes():
    entries = [(1, 2, "t s"), (-2, -1, "x"), (-1, 1.001, "e\u0301"), (1, 1, "sp"), (1.5, 3, " ")]
    assert Tier("phones", -2, 3, entries).normalize_entries() == [(0, 1, "é"), (1, 2, "t_s"), (2, 3, "")]


@pytest.mark.parametrize("entries", [[(0, 1, "a"), (0.9, 2, "b")], [(0, 1, "a"), (0, 1, "b")], [(2, 1, "a")]])
def test_contradictory_times_are_rejected(entries):
    with pytest.raises(UserError, match="tier 'phones'"):
        Tier("phones", 0, 2, entries).normalize_entries()


@given(st.lists(st.tuples(st.integers(-5, 30), st.integers(0, 10), st.sampled_from(["", "a", "b"])), max_size=6))
def test_normalized_intervals_are_disjoint(rows):
    entries = [(start / 1000, (start + duration) / 1000, text) for start, duration, text in rows]
    intervals = Tier("phones", 0, 1, entries).normalize_entries()
    assert all(0 <= start < end for start, end, _ in intervals)
    assert all(previous[1] <= following[0] for previous, following in pairwise(intervals))
