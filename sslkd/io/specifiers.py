"""Kaldi's rspecifiers and wspecifiers, and the locations that an scp line can name."""

import re
from typing import NamedTuple

from sslkd.errors import UserError

_READ_OPTIONS = {"ark", "scp", "b", "t", "o", "no", "p", "np", "s", "ns", "cs", "ncs", "bg"}
_WRITE_OPTIONS = {"ark", "scp", "b", "t", "f", "nf", "p"}
_TABLE_PREFIX = re.compile(r"^([a-z]+,)*(ark|scp)(,[a-z]+)*:")
_RANGE = re.compile(r"(?:(\d{1,10}):(\d{1,10})|:)", re.ASCII)


class ReadSpecifier(NamedTuple):
    """A parsed rspecifier. `is_script` is true for scp, and `permissive` is Kaldi's option p."""

    is_script: bool
    source: str
    permissive: bool


class WriteSpecifier(NamedTuple):
    """A parsed wspecifier: the ark target, the optional scp target, and whether records are text."""

    archive: str
    script: str | None
    text: bool


class Location(NamedTuple):
    """A file or a command, with an optional byte offset and optional row and column ranges."""

    source: str
    offset: int = 0
    rows: slice | None = None
    columns: slice | None = None

    @property
    def is_file(self) -> bool:
        """Whether `source` is a file, rather than standard input or a command."""
        return is_input_file(self.source)


def is_input_file(source: str) -> bool:
    """Return whether `source` is a path, rather than '-' or 'command |'."""
    return source != "-" and not source.endswith("|")


def is_output_file(target: str) -> bool:
    """Return whether `target` is a path, rather than standard output or '| command'."""
    return target not in ("-", "/dev/stdout") and not target.startswith("|")


def is_table_specifier(text: str) -> bool:
    """Return whether `text` starts with a table prefix such as 'ark,t:' or 'scp:'."""
    return bool(_TABLE_PREFIX.match(text))


def strip_table_prefix(text: str) -> str:
    """Remove the table prefix from `text`. Kaldi specifies even text files such as utt2spk as ark:FILE."""
    return _TABLE_PREFIX.sub("", text)


def _split_specifier(specifier: str, valid_options: set[str], example: str) -> tuple[list[str], str]:
    prefix, colon, operand = specifier.partition(":")
    options = [option.strip() for option in prefix.split(",")]
    if not colon or not {"ark", "scp"} & set(options) or not operand.strip() or "\0" in operand:
        raise UserError(f"'{specifier}' is not a table specifier; write it as {example}")
    if unknown_options := set(options) - valid_options:
        option_list = ", ".join(sorted(valid_options))
        raise UserError(f"'{specifier}': unknown option '{min(unknown_options)}'; the options are {option_list}")
    return options, operand.strip()


def parse_rspecifier(specifier: str) -> ReadSpecifier:
    """Parse a Kaldi rspecifier, such as 'scp,p:feats.scp' or 'ark:command |'."""
    options, source = _split_specifier(specifier, _READ_OPTIONS, "scp:FILE, ark:FILE or 'ark:COMMAND |'")
    if "ark" in options and "scp" in options:
        raise UserError(f"'{specifier}': read either ark: or scp:, not both")
    return ReadSpecifier("scp" in options, source, "p" in options)


def parse_wspecifier(specifier: str) -> WriteSpecifier:
    """Parse a Kaldi wspecifier, such as 'ark,t:-' or 'ark,scp:x.ark,x.scp'."""
    example = "ark:FILE, ark,t:- or ark,scp:FILE.ark,FILE.scp"
    options, target = _split_specifier(specifier, _WRITE_OPTIONS, example)
    if "scp" not in options:
        return WriteSpecifier(target, None, "t" in options)
    # Kaldi splits at the first comma. Preferring the one after ".ark" lets directories have commas.
    comma_index = target.find(".ark,") + 4 if ".ark," in target else target.find(",")
    archive, script = target[:comma_index].strip(), target[comma_index + 1 :].strip()
    if "ark" not in options[: options.index("scp")] or comma_index < 1 or not script:
        raise UserError(f"'{specifier}' is not a table specifier; write it as {example}")
    if not is_output_file(archive) or archive == script:
        raise UserError(f"'{specifier}': with an scp output, the ark must be a file, at a different path")
    return WriteSpecifier(archive, script, "t" in options)


def parse_location(text: str) -> Location:
    """Parse an scp value: 'x.ark:6[3:5,0:12]', 'x.mat' or 'command |'. Ranges are inclusive, as in Kaldi."""
    if not text:
        raise UserError("expected 'key location', but there is only a key")
    source, _, offset = text.rpartition(":")
    if source and offset.isdigit() and offset.isascii() and len(offset) < 19:
        return Location._make((source, int(offset), None, None))
    if not (text.endswith("]") and "[" in text):
        return Location(text)
    text, _, ranges_text = text[:-1].rpartition("[")
    ranges = [_parse_range(part, ranges_text) for part in ranges_text.split(",")]
    if len(ranges) > 2 or text.endswith("]"):
        raise UserError(f"invalid range [{ranges_text}]; write [FIRST:LAST] or [FIRST:LAST,FIRST:LAST]")
    return Location(*parse_location(text)[:2], *ranges)


def _parse_range(part: str, ranges_text: str) -> slice | None:
    match = _RANGE.fullmatch(part.strip())
    if match and match[1] is None:
        return None
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"invalid range [{ranges_text}]; write [FIRST:LAST] or [FIRST:LAST,FIRST:LAST]")
    return slice(int(match[1]), int(match[2]) + 1)


def make_ark_scp_wspecifier(directory: object, stem: str) -> str:
    """Return the wspecifier for STEM.ark and STEM.scp in `directory`."""
    return f"ark,scp:{directory}/{stem}.ark,{directory}/{stem}.scp"
