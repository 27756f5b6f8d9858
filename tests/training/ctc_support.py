"""A small transcribed feature table, and the command that trains on it."""

import numpy as np

from sslkd.data.ctc_units import CtcUnits
from tests.support import LEXICON, write_table

TINY_CTC = ["train", "--criterion=ctc", "--role=teacher", "--units=ctc", "--text=ctc/text", "--feats=scp:ctc/feats.scp"]
TINY_CTC += ["--hidden=24", "--layers=1", "--epochs=15", "--batch-steps=100", "--learning-rate=0.02", "--dropout=0.1"]


def make_transcribed_frames(directory, utterance_count=24):
    """Write feats.scp, text and the units. Each unit has a feature column of its own."""
    random = np.random.default_rng(0)
    directory.mkdir()
    texts = {
        f"u{index:03}": " ".join(random.choice(list(LEXICON), random.integers(1, 5)))
        for index in range(utterance_count)
    }
    units = CtcUnits.from_transcripts(texts.values())
    feats = {}
    for key, text in texts.items():
        sequence = [0, *units.encode_words(text.split()), 0]
        rows = np.eye(len(units.classes))[np.repeat(sequence, random.integers(4, 8, len(sequence)))]
        feats[key] = (rows + random.normal(0, 0.1, rows.shape)).astype(np.float32)
    units.write(directory)
    write_table(directory / "feats", feats)
    (directory / "text").write_text("".join(f"{key} {text}\n" for key, text in texts.items()))
    return feats, texts
