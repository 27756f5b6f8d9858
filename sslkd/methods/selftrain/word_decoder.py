"""The graph, search options and confidence model with which a frame-level model directory recognises words."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from sslkd.config import update_settings
from sslkd.data.labels import FrameTiming
from sslkd.data.orthography import is_marker
from sslkd.decode.graph import DecodingGraph
from sslkd.decode.options import Scales, SearchOptions
from sslkd.decode.search import Decoder
from sslkd.errors import UserError, prefix_errors
from sslkd.hmm.topology import MinimumDurationTopology
from sslkd.io.atomic import open_atomic_file, register_managed_directory, write_json
from sslkd.io.textfile import read_json
from sslkd.methods.selftrain.confidence import ConfidenceModel, fit_word_confidence
from sslkd.methods.selftrain.confidence_features import iterate_hypotheses
from sslkd.methods.selftrain.options import WORD_DECODER_FILES
from sslkd.models.storage import Model
from sslkd.scoring.error_rate import get_word_indices, join_morphemes
from sslkd.scoring.words import WordSet

_SETTINGS_FILE, _CONFIDENCE_FILE, *_GRAPH_FILES = WORD_DECODER_FILES


def add_word_decoder(
    graph_directory: Path, dev: WordSet, options: SearchOptions, morpheme_mark: str, model_directory: Path
) -> None:
    """Copy the graph to `model_directory`, with a confidence model that is trained at its scales.json on `dev`."""
    if DecodingGraph.read(graph_directory).classes != Model.read(model_directory).classes:
        raise UserError(f"{graph_directory}: has other classes than {model_directory}; build it from that classes.txt")
    register_managed_directory(model_directory, WORD_DECODER_FILES)
    scales_path = model_directory / "scales.json"
    stored_scales = read_json(scales_path)
    with prefix_errors(scales_path):
        scales = update_settings(Scales(), stored_scales)
    fit_word_confidence(dev, scales).write(model_directory / _CONFIDENCE_FILE)
    for name in _GRAPH_FILES:
        with open_atomic_file(model_directory / name) as stream:
            stream.write((graph_directory / name).read_bytes())
    write_json(model_directory / _SETTINGS_FILE, asdict(options) | {"join": morpheme_mark})


class LatticeWordDecoder:
    """Decodes the posteriors of a model directory that `add_word_decoder` completed."""

    def __init__(self, model_directory: Path, model: Model) -> None:
        stored = read_json(model_directory / _SETTINGS_FILE)
        self._morpheme_mark = stored.pop("join", "")
        with prefix_errors(model_directory / _SETTINGS_FILE):
            options = update_settings(SearchOptions(), stored)
        graph = DecodingGraph.read(model_directory)
        self._vocabulary, self._timing = graph.words, FrameTiming.from_description(model.features)
        self._decoder = Decoder(graph.arcs, MinimumDurationTopology(self._timing.min_phone_frames), options)
        self._scaled_log_priors = options.prior_scale * np.log(model.priors)
        self._confidence_model = ConfidenceModel.read(model_directory / _CONFIDENCE_FILE)

    def decode_utterance(self, log_posteriors: np.ndarray) -> list[tuple[str, float, float, float]]:
        """Return each word of `log_posteriors` [frame, class], its start and end in seconds, and its confidence."""
        lattice = self._decoder.decode_utterance(log_posteriors - self._scaled_log_priors)
        model, mark = self._confidence_model, self._morpheme_mark
        if not (best := next(iterate_hypotheses(self._vocabulary, lattice, None, model.scales, 0.0), None)):
            return []
        starts, ends = map(self._timing.frames_to_times, lattice.get_frame_spans(lattice.select_word_arcs(best.path)))
        confidences = model.score_hypothesis(best).words
        word_indices, words = get_word_indices(best.words, mark), []
        for word_index, word in enumerate(join_morphemes(best.words, mark)):
            first, count = word_indices.index(word_index), word_indices.count(word_index)
            if not is_marker(word):
                confidence = confidences[first : first + count].mean()
                words.append((word, float(starts[first]), float(ends[first + count - 1]), float(confidence)))
        return words
