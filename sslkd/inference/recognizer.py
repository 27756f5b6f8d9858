"""The one path from a model directory to results: posteriors for features, tokens for recordings, and streams.

The modules for audio and decoding are imported on first use, so that a posterior dump does not load them.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from sslkd.data.labels import FrameTiming
from sslkd.data.options import ArchiveOptions
from sslkd.data.posteriors import PosteriorFormat, Posteriors
from sslkd.errors import UserError, prefix_errors
from sslkd.features.context import get_stored_transform
from sslkd.features.options import PostprocessOptions, SpectrumOptions, parse_stored_options
from sslkd.features.provenance import find_mismatch
from sslkd.inference.batching import Utterance, infer_posteriors
from sslkd.inference.feature_shard import FeatureShard
from sslkd.inference.sources import PosteriorTable
from sslkd.inference.streamable import check_streamable
from sslkd.io.progress import track_progress
from sslkd.io.shards import Shard
from sslkd.models.frontends.states import StateFrontend
from sslkd.models.frontends.transformer import optimize_for_inference
from sslkd.models.network import Network
from sslkd.models.storage import Model
from sslkd.runtime.hardware import configure_cpu, select_device

if TYPE_CHECKING:
    from sslkd.decode.phones import PhoneDecoder
    from sslkd.inference.streaming import PosteriorStream
    from sslkd.inference.transcription import RecognitionResult
    from sslkd.inference.word_transcription import WordDecoder

T = TypeVar("T")


class Recognizer:
    """A trained model with its feature settings, frontend, network and decoder."""

    def __init__(self, model_directory: Path, device: str = "auto") -> None:
        self.model_directory = model_directory
        self.model = Model.read(model_directory)
        self._device = device

    def compute_posterior_table(
        self,
        feats_rspecifier: str,
        options: ArchiveOptions,
        shard: Shard = Shard(),
        audio_directory: Path | None = None,
    ) -> PosteriorTable:
        """Return the posteriors of the utterances in `shard` of the feature table, encoded as `options` specify.

        A pretrained encoder reads wav.scp in `audio_directory`, by default the directory of the features' scp.
        """
        feats = FeatureShard(feats_rspecifier, shard)
        timing = self.model.compute_output_timing(self._get_timing(feats))
        posterior_format = PosteriorFormat(options, self.model.classes, self.model.priors, timing)
        audio_directory = audio_directory or Path(feats.name).parent
        records = self._run_network(feats, audio_directory, posterior_format.encode_record, posterior_format.top_k)
        return PosteriorTable(
            posterior_format, records, feats.frame_count and self._network.count_steps(feats.frame_count)
        )

    @cached_property
    def word_decoder(self) -> "WordDecoder | None":
        """The tuned search of a CTC model. A frame-level model has none, and gives phones, unless one is assigned."""
        if not self.model.units:
            return None
        from sslkd.decode.ctc_decoder import CtcDecoder

        return CtcDecoder.read(self.model_directory)

    def transcribe_audio(
        self, audio_paths: Mapping[str, Path], channel: int = -1
    ) -> Iterator["RecognitionResult | UserError"]:
        """Yield, in order, each recording's timed tokens, or the error that makes it unreadable.

        `audio_paths` is keyed by distinct tokens. `channel` -1 averages the channels.
        """
        if self.word_decoder:
            return self._transcribe_words(audio_paths, channel, self.word_decoder)
        return self._transcribe_phones(audio_paths, channel)

    def open_stream(self) -> "PosteriorStream":
        """Start a stream of one speaker's audio. The recognizer's device must be the CPU."""
        from sslkd.features.online import OnlineFeatureExtractor
        from sslkd.inference.streaming import PosteriorStream

        with prefix_errors(self.model_directory):
            check_streamable(self.model)
            extractor = OnlineFeatureExtractor(*self._parse_feature_settings())
        return PosteriorStream(extractor, self._network)

    @cached_property
    def _network(self) -> Network:
        with prefix_errors(self.model_directory):
            network = Network.from_model(self.model)
        optimize_for_inference(network.to(select_device(self._device)))
        return network

    def _transcribe_words(
        self, audio_paths: Mapping[str, Path], channel: int, decoder: "WordDecoder"
    ) -> Iterator["RecognitionResult | UserError"]:
        from sslkd.inference.word_transcription import FeaturePipeline, TimedWord, transcribe_words

        frontend = self.model.frontend
        compute_inputs: Callable[[Iterable[Utterance]], Iterator[Utterance]]
        if isinstance(frontend, StateFrontend):
            sample_rate, compute_inputs = frontend.sample_rate, partial(frontend.compute_states, device=self._device)
        else:
            with prefix_errors(self.model_directory):
                if frontend.input_kind != "features":
                    raise UserError("has an encoder from store-states, so it gives no words; use encode-audio and CTC")
                pipeline = FeaturePipeline(*self._parse_feature_settings())
            sample_rate, compute_inputs = round(pipeline.spectrum.sample_frequency), pipeline.compute_features
        configure_cpu()
        network = self._network

        def decode_segments(segments: Iterable[Utterance]) -> Iterator[tuple[str, Sequence[TimedWord]]]:
            return infer_posteriors(
                network, compute_inputs(segments), lambda rows: decoder.decode_utterance(rows.log_probs)
            )

        return transcribe_words(audio_paths, channel, sample_rate, decode_segments)

    def _transcribe_phones(
        self, audio_paths: Mapping[str, Path], channel: int
    ) -> Iterator["RecognitionResult | UserError"]:
        from sslkd.inference import transcription

        with prefix_errors(self.model_directory):
            spectrum, postprocess, transform = self._parse_feature_settings()
        decoder = self._read_decoder()
        hypotheses = {}
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_directory = Path(temporary_directory, "data")
            sample_rate = round(spectrum.sample_frequency)
            recordings, errors = transcription.segment_recordings(audio_paths, channel, sample_rate, data_directory)
            if any(recording.utterances for recording in recordings.values()):
                feats = FeatureShard(transcription.extract_features(data_directory, spectrum, postprocess, transform))
                timing = self._get_timing(feats)
                for key, posteriors in self._run_network(feats, data_directory, lambda posteriors: posteriors):
                    hypotheses[key] = transcription.decode_with_confidences(decoder, posteriors, timing)
        for key in audio_paths:
            yield errors.get(key) or transcription.merge_hypotheses(recordings[key], hypotheses)

    def _read_decoder(self) -> "PhoneDecoder":
        """Return the decoder that stage 7 tuned, or else one with a uniform bigram."""
        from sslkd.decode.phones import PhoneDecoder

        path = self.model_directory / "decoder.json"
        return PhoneDecoder.read(path) if path.exists() else PhoneDecoder.from_uniform_bigram(self.model.classes)

    def _parse_feature_settings(self) -> tuple[SpectrumOptions, PostprocessOptions, np.ndarray | None]:
        return *parse_stored_options(self.model.features), get_stored_transform(self.model.features)

    def _get_timing(self, feats: FeatureShard) -> FrameTiming:
        return FrameTiming.from_description(feats.description or self.model.features)

    def _run_network(
        self, feats: FeatureShard, audio_directory: Path, postprocess: Callable[[Posteriors], T], top_k: int = 0
    ) -> Iterator[tuple[str, T]]:
        """Check the feature settings and load the network now, and compute the posteriors on iteration."""
        if mismatch := find_mismatch(self.model.features, feats.description):
            name, expected, actual = mismatch
            problem = f"{name} is {actual}, but model {self.model_directory} was trained with {expected}"
            raise UserError(f"{feats.name}: {problem}; use the feature options in its model.json")
        configure_cpu()
        network = self._network

        def iterate_results() -> Iterator[tuple[str, T]]:
            with track_progress("posteriors", feats.frame_count, "frames") as advance:
                inputs = self._compute_inputs(feats, audio_directory, advance)
                yield from infer_posteriors(network, inputs, postprocess, top_k, feats.group_size)

        return iterate_results()

    def _compute_inputs(
        self, feats: FeatureShard, audio_directory: Path, advance: Callable[[int], object]
    ) -> Iterator[Utterance]:
        model, timing = self.model, self._get_timing(feats)
        utterances = model.frontend.compute_inputs(feats, audio_directory, timing, feats.group_size, self._device)
        for key, inputs in utterances:
            if len(inputs) and inputs.shape[1] != model.dimension:
                raise UserError(
                    f"{feats.name}: utterance '{key}' has feature dimension {inputs.shape[1]}, but model "
                    f"{self.model_directory} expects {model.dimension}; use the feature options in its model.json"
                )
            yield key, inputs
            advance(len(inputs))
