"""Class tables (`symbol column`), and the map that folds classes for scoring."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sslkd.errors import UserError, suggest_closest_name
from sslkd.io.atomic import write_lines
from sslkd.io.textfile import Line, normalize_text, parse_keyed_lines, read_lines

MAX_CLASSES = 100_000
# The limit for algorithms that are quadratic in the class count, or that build HMM states for each class.
MAX_PHONES = 2000


@dataclass(frozen=True)
class ClassTable:
    """The class symbols, in the order of the posterior columns."""

    symbols: tuple[str, ...]
    """In NFC. If a stored table has two spellings of a symbol, the second keeps its spelling and its column."""

    def __post_init__(self) -> None:
        if all(map(str.isascii, self.symbols)):
            return
        symbols, used_symbols = list(self.symbols), set(self.symbols)
        for column, normalized in enumerate(map(normalize_text, self.symbols)):
            if normalized not in used_symbols:
                symbols[column] = normalized
                used_symbols.add(normalized)
        object.__setattr__(self, "symbols", tuple(symbols))

    @classmethod
    def from_count(cls, count: int) -> "ClassTable":
        """Return `count` unnamed classes, such as pdf ids."""
        if not 0 < count <= MAX_CLASSES:
            raise UserError(f"{count} classes is outside the limits of 1 to {MAX_CLASSES}")
        return cls(tuple(map(str, range(count))))

    @classmethod
    def read(cls, path: Path) -> "ClassTable":
        """Read a file of `symbol column` lines."""

        def parse_column(line: Line) -> int:
            column = line.parse_fields("symbol column", 2, 2)[1]
            if not (column.isascii() and column.isdigit() and len(column) < 10):
                raise UserError(f"'{column}' is not a column number")
            return int(column)

        columns = parse_keyed_lines(read_lines(path), parse_column)
        if not 0 < len(columns) <= MAX_CLASSES:
            raise UserError(f"{path}: has {len(columns)} classes; the limits are 1 to {MAX_CLASSES}")
        if missing_columns := set(range(len(columns))) - set(columns.values()):
            raise UserError(f"{path}: no symbol has column {min(missing_columns)}; number them 0 to {len(columns) - 1}")
        return cls(tuple(sorted(columns, key=columns.__getitem__)))

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "ClassTable | None":
        """Return the classes in an archive's `description`, or None if it lists none."""
        return cls(tuple(description["classes"])) if "classes" in description else None

    def write(self, path: Path) -> None:
        """Write `symbol column` lines to `path`."""
        write_lines(path, (f"{symbol} {column}" for column, symbol in enumerate(self.symbols)))

    def __len__(self) -> int:
        return len(self.symbols)

    def __contains__(self, symbol: str) -> bool:
        return normalize_text(symbol) in self._columns

    @cached_property
    def is_named(self) -> bool:
        """Whether the symbols differ from their column numbers."""
        return self != self.from_count(len(self))

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {symbol: column for column, symbol in enumerate(self.symbols)}

    def get_column(self, symbol: str) -> int:
        """Return the column of `symbol`; raise UserError if it is not a class."""
        if symbol not in self._columns and (symbol := normalize_text(symbol)) not in self._columns:
            query = symbol.swapcase() if symbol.swapcase() in self._columns else symbol
            raise UserError(f"'{symbol}' is not in the class table; {suggest_closest_name(query, self.symbols)}")
        return self._columns[symbol]

    def get_columns(self, symbols: Sequence[str]) -> list[int]:
        """Return the column of each of `symbols`."""
        try:
            return list(map(self._columns.__getitem__, symbols))
        except KeyError:
            return list(map(self.get_column, symbols))


def reconcile_class_tables(class_tables_by_source: dict[str, ClassTable | None]) -> ClassTable | None:
    """Return the table on which all sources agree, or None. An unnamed table agrees with any table of its size."""
    entries = [(source, table) for source, table in class_tables_by_source.items() if table]
    if not entries:
        return None
    (first_source, first), *others = sorted(entries, key=lambda entry: not entry[1].is_named)
    for source, table in others:
        if len(table) != len(first):
            difference = f"{len(first)} classes against {len(table)}"
        elif table.is_named and table != first:
            column = next(index for index, symbol in enumerate(first.symbols) if symbol != table.symbols[index])
            difference = f"column {column} is '{first.symbols[column]}' against '{table.symbols[column]}'"
        else:
            continue
        raise UserError(f"the class tables of {first_source} and {source} differ ({difference}); use one for both")
    return first


def load_class_tables(path: Path | None, count: int | None) -> dict[str, ClassTable | None]:
    """Return the tables that --classes (`path`) and --num-classes (`count`) specify, by source."""
    return {
        str(path): ClassTable.read(path) if path else None,
        "--num-classes": None if count is None else ClassTable.from_count(count),
    }


class ScoreMap:
    """A map of `symbol folded` lines. A symbol without a target is not scored, and an unlisted one maps to itself."""

    def __init__(self, path: Path | None, classes: ClassTable) -> None:
        def parse_target(line: Line) -> str:
            return "".join(line.parse_fields("symbol [folded]", 1, 2)[1:])

        lines = (line._replace(text=normalize_text(line.text)) for line in (read_lines(path) if path else ()))
        self._targets = parse_keyed_lines(lines, parse_target)
        if path and not self._targets:
            raise UserError(f"{path}: is empty; fill it, or remove it")
        classes_by_lowercase = {symbol.lower(): symbol for symbol in classes.symbols}
        for symbol in sorted({*self._targets, *self._targets.values()} - set(classes.symbols)):
            if class_symbol := classes_by_lowercase.get(symbol.lower()):
                raise UserError(f"{path}: '{symbol}' is not a class, but '{class_symbol}' is; match its case")
        if any(self._targets.values()) and classes and self._targets.keys().isdisjoint(classes.symbols):
            raise UserError(f"{path}: none of its symbols is a class; for an external archive, give --classes")
        targets = [self._targets.get(symbol, symbol) for symbol in map(normalize_text, classes.symbols)]
        indices = {target: index for index, target in enumerate(dict.fromkeys(targets))} | {"": -1}
        self.group_indices = [indices[target] for target in targets]
        """The index of each column's folded class; -1 if it is not scored."""

    def fold_symbols(self, symbols: Iterable[str]) -> list[str]:
        """Return the folded `symbols`, without those that are not scored."""
        return [folded for symbol in map(normalize_text, symbols) if (folded := self._targets.get(symbol, symbol))]
