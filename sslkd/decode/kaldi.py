"""Word decoding with Kaldi's binaries, which must be on the PATH."""

import gzip
import shlex
import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from sslkd.data.alignments import count_pdfs
from sslkd.decode.options import LatticeOptions
from sslkd.errors import UserError
from sslkd.io.atomic import reserve_atomic_path
from sslkd.io.parallel import count_available_cores
from sslkd.io.records import INTEGERS
from sslkd.io.tables import Table
from sslkd.io.textfile import read_pairs
from sslkd.io.writer import open_table_writer

_DECODER_PROGRAM = "latgen-faster-mapped-parallel"


def require_kaldi(*programs: str) -> None:
    """Raise `UserError` unless all of Kaldi's `programs` are on the PATH."""
    for program in programs:
        if not shutil.which(program):
            raise UserError(f"Kaldi's {program} is not on the PATH; source your path.sh first")


def _check_pdf_counts(model_path: Path, graph_dir: Path, num_classes: int) -> None:
    pdf_counts = {model_path: str(count_pdfs(model_path))}
    num_pdfs_path = graph_dir / "num_pdfs"
    if num_pdfs_path.exists():
        pdf_counts[num_pdfs_path] = num_pdfs_path.read_text().strip()
    for path, pdf_count in pdf_counts.items():
        if pdf_count != str(num_classes):
            raise UserError(
                f"{path} has {pdf_count} pdfs, but the network has {num_classes} classes; train on its alignments"
            )


def make_lattices(
    loglikes: Iterable[tuple[str, np.ndarray]],
    num_classes: int,
    model_path: Path,
    graph_dir: Path,
    options: LatticeOptions,
    output_path: Path,
) -> None:
    """Decode `loglikes` [frame, pdf] with HCLG.fst, and write gzipped lattices, as steps/decode.sh does."""
    require_kaldi(_DECODER_PROGRAM)
    graph_path = graph_dir.absolute() / "HCLG.fst"
    if not graph_path.is_file():
        raise UserError(f"{graph_path}: no such file; specify an output directory of mkgraph.sh")
    _check_pdf_counts(model_path, graph_dir, num_classes)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in vars(options).items()]
    decoder_command = [
        _DECODER_PROGRAM,
        f"--num-threads={count_available_cores()}",
        "--print-args=false",
        "--verbose=-1",
        "--allow-partial=true",
        *flags,
    ]
    decoder_command += [str(model_path.absolute()), str(graph_path), "ark:-", "ark:-"]
    utterances = ((key, matrix) for key, matrix in loglikes if len(matrix))
    with reserve_atomic_path(output_path) as temporary_path:
        # A job's shard may be empty, and Kaldi's decoder fails on empty input.
        first_utterance = next(utterances, None)
        decoder_pipe = f"{shlex.join(decoder_command)} | " if first_utterance else ""
        wspecifier = f"ark:| {decoder_pipe}gzip -1 -c > {shlex.quote(str(temporary_path))}"
        with open_table_writer(wspecifier, allow_empty=True) as write:
            for key, matrix in chain([first_utterance] if first_utterance else [], utterances):
                write(key, matrix)


class KaldiLatticeDirectory:
    """The lat.*.gz files of one decoding directory."""

    def __init__(self, directory: Path, graph_dir: Path) -> None:
        require_kaldi("lattice-scale", "lattice-add-penalty", "lattice-best-path")
        self._lattice_paths = sorted(map(str, directory.absolute().glob("lat.*.gz")))
        if not self._lattice_paths:
            raise UserError(f"{directory}: has no lat.*.gz; run kaldi-decode first")
        self._word_table_path = graph_dir / "words.txt"
        word_to_id = read_pairs(self._word_table_path, "word number")
        self._id_to_word = {word_id: word for word, word_id in word_to_id.items()}

    @property
    def is_empty(self) -> bool:
        """Whether all files are empty after decompression."""
        for path in self._lattice_paths:
            with gzip.open(path) as stream:
                if stream.read(1):
                    return False
        return True

    def find_best_words(self, lm_weight: float, insertion_penalty: float) -> dict[str, list[str]]:
        """Return each utterance's one-best words at this language model weight and word insertion penalty."""
        programs = (
            f"lattice-scale --inv-acoustic-scale={lm_weight}",
            f"lattice-add-penalty --word-ins-penalty={insertion_penalty}",
            "lattice-best-path",
        )
        filters = "".join(f" {program} --print-args=false --verbose=-1 ark:- ark:- |" for program in programs)
        rspecifier = f"ark:{shlex.join(['gunzip', '-c', *self._lattice_paths])} |{filters}"
        try:
            return {
                key: [self._id_to_word[str(word_id)] for word_id in word_ids]
                for key, word_ids in Table(rspecifier, INTEGERS)
            }
        except KeyError as error:
            raise UserError(
                f"{self._word_table_path}: has no word {error}; use the symbol table of the graph of these lattices"
            ) from None
