"""The exception for user errors, which is printed as one line, and helpers that format its messages."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class UserError(Exception):
    """An error in the input or the settings. The message names the file, the key and the remedy."""


# Readers call this for each invalid line: `raise_error` stops at the first, and a validator collects them all.
ErrorHandler = Callable[[UserError], None]


def raise_error(error: UserError) -> None:
    """Raise `error`. This is the default `ErrorHandler`."""
    raise error from None


@contextmanager
def prefix_errors(context: object) -> Iterator[None]:
    """Prefix the message of any UserError from the block with `context`, such as a path or a key."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{context}: {error}" if context else str(error)) from None


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an ImportError from the block to a UserError that says how to install the optional dependency `extra`."""
    try:
        yield
    except ImportError as error:
        hint = f"in sslkd's checkout, run: pip install '.[{extra}]'"
        raise UserError(f"this needs {error.name}, from the '{extra}' extra; {hint}") from None


def format_truncated_list(names: Collection[str], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, and append the count of the others."""
    joined_names = ", ".join(islice(names, limit))
    return joined_names if len(names) <= limit else f"{joined_names} and {len(names) - limit} more"


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint that gives the closest match to `name` among `valid_names`."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1, cutoff=0.0)
    return f"did you mean '{matches[0]}'?" if matches else "there are none"


def format_error(error: BaseException) -> str:
    """Format `error` as one line, with the file name of an OSError."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, UserError) else " ".join(str(error).split())
