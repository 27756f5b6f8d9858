from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support import SAMPLE_RATE, read_file_lines


@pytest.mark.parametrize("text_names", [("train/text", "dev/text"), ("train/train_text", "test/test_text")])
def test_both_distributions_are_prepared(cli, text_names):
    files = {"LM/iban-bp-2012.txt": "nya anak\n", "lang/dict/lexicon.txt": "<sil>\tSIL\nnya\tNJ a\n"}
    for seed, (name, key) in enumerate(zip(text_names, ("ibf_002_001", "ibm_005_003"), strict=True)):
        files[f"data/{name}"] = f"{key} iya madah\n"
        (audio_path := Path(f"iban/data/wav/{key[:7]}/{key}.wav")).parent.mkdir(parents=True)
        soundfile.write(audio_path, np.random.default_rng(seed).normal(0, 0.1, SAMPLE_RATE), SAMPLE_RATE)
    for name, content in files.items():
        Path("iban", name).parent.mkdir(parents=True, exist_ok=True)
        Path("iban", name).write_text(content)
    cli("prepare-iban", "--use-lexicon", "iban", "data")
    assert Path("data/lexicon.txt").read_text() == files["lang/dict/lexicon.txt"]
    cli("prepare-iban", "iban", "data")
    cli("validate-data-dir", "data")
    assert read_file_lines("data/test/utt2spk") == ["ibm_005_003 ibm_005"]
    assert read_file_lines("data/train/text") == ["ibf_002_001 iya madah"]
    assert read_file_lines("data/lm_text.txt") == ["nya anak"] and not Path("data/lexicon.txt").exists()
    audio_path.unlink()
    assert "ibm_005_003.wav" in cli.expect_error("prepare-iban", "iban", "data")
