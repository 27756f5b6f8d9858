"""Finished features for a data directory, in one step (make-fbank)."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sslkd.data.datadir import DataDir
from sslkd.features.compute import compute_features
from sslkd.features.options import PostprocessOptions, SpectrumOptions
from sslkd.features.postprocess import postprocess_features
from sslkd.io.specifiers import make_ark_scp_wspecifier


def make_directory_features(
    directory: DataDir, spectrum: SpectrumOptions, postprocessing: PostprocessOptions, output_directory: Path
) -> None:
    """Compute and post-process the features of `directory`, without keeping the raw ones."""
    wav_rspecifier = f"scp:{directory.path / 'wav.scp'}"
    segments_path = directory.path / "segments" if directory.has_file("segments") else None
    channels = {key: segment.channel for key, segment in directory.segments.items()}
    parent = output_directory.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{output_directory.name}.", dir=parent) as raw_directory:
        wspecifier = make_ark_scp_wspecifier(Path(raw_directory), "feats")
        compute_features(spectrum, wav_rspecifier, wspecifier, segments_path, channels=channels)
        postprocess_features(
            directory, f"scp:{raw_directory}/feats.scp", postprocessing, spectrum, None, output_directory
        )
