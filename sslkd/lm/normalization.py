"""Text files rewritten as normalised words."""

import logging
from pathlib import Path

from sslkd.data.lexicon import read_text
from sslkd.data.tokenizer import Tokenizer
from sslkd.errors import UserError
from sslkd.lm.text import open_text_output, read_text_blocks

log = logging.getLogger(__name__)


def normalize_text_file(tokenizer: Tokenizer, input_path: Path, output_path: Path, is_keyed: bool) -> None:
    """Write the words of each line of `input_path`, joined by spaces. With `is_keyed`, lines start with an id."""
    if is_keyed:
        lines = (([key], " ".join(tokens)) for key, tokens in read_text(input_path).items())
    else:
        lines = (([], line) for block in read_text_blocks(input_path) for line in block.text.split("\n"))
    word_count = 0
    with open_text_output(output_path) as stream:
        for keys, text in lines:
            words = tokenizer.tokenize_text(text)
            word_count += len(words)
            if keys or words:
                stream.write(f"{' '.join(keys + words)}\n".encode())
        if not word_count:
            raise UserError(f"{input_path}: has no words; expected one sentence on each line")
    log.info("wrote %d words", word_count)
