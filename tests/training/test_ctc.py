"""CTC training: the loss, the batches, the model directory and its posteriors."""

import json
from collections import Counter
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
import torch

from sslkd.data.ctc_units import CtcUnits
from sslkd.data.posteriors import PosteriorReader
from sslkd.inference.batching import infer_posteriors
from sslkd.io.manifest import Entry, append_entry, list_replaced_files
from sslkd.models.network import Network
from sslkd.models.storage import Model
from sslkd.training.checkpoint import Checkpoint
from sslkd.training.criteria.ctc import compute_ctc_losses
from sslkd.training.data.augment import Augmenter
from sslkd.training.data.buckets import BucketSampler
from sslkd.training.data.corpus import Sources
from sslkd.training.data.transcripts import TranscriptCorpus, Transcripts, count_required_steps
from sslkd.training.optimizer import Optimizer
from sslkd.training.options import get_preset_settings
from tests.support import write_table
from tests.training.ctc_support import TINY_CTC, make_transcribed_frames

SETTINGS = replace(get_preset_settings("default", "teacher", "ctc"), subsampling=2, hidden=8, layers=3)
SHORT_CTC = [*TINY_CTC, "--epochs=1"]


@pytest.fixture
def corpus(cli):
    return make_transcribed_frames(Path("ctc"))


def collapse_path(path):
    return [unit for unit, _ in groupby(path) if unit]


def read_weights(model):
    return np.concatenate([array.ravel() for array in Model.read(Path(model)).weights.values()])


def create_sampler(settings, weights=None, epoch_count=1, on_gpu=False):
    units, sources = CtcUnits.read(Path("ctc")), Sources("scp:ctc/feats.scp", text=(Path("ctc/text"),), weights=weights)
    corpus = TranscriptCorpus(sources, units, {"units": units.classes}, settings)
    return BucketSampler(corpus, settings, epoch_count, 1, on_gpu)


def test_loss_and_gradient_equal_enumeration_of_all_paths():
    logits = torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    sequences, step_counts = [[1, 2], [1, 1], [], [2, 2, 1]], [5, 3, 2, 4]
    expected = []
    for column, (units, step_count) in enumerate(zip(sequences, step_counts, strict=True)):
        paths = [path for path in product(range(3), repeat=step_count) if collapse_path(path) == units]
        expected.append(-logits[:, column].log_softmax(1)[range(step_count), paths].sum(1).logsumexp(0))
    padded = torch.tensor([units + [0] * (3 - len(units)) for units in sequences])
    transcripts = Transcripts(padded, torch.tensor([len(units) for units in sequences]))
    actual = compute_ctc_losses(logits, torch.tensor(step_counts), transcripts)
    torch.testing.assert_close(actual, torch.stack(expected))
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(sum(expected), logits))


@pytest.mark.parametrize("units", [[1, 2, 1], [1, 1, 1], [2, 2, 1]])
def test_required_steps_equal_shortest_path(units):
    paths = (path for length in range(6) for path in product(range(3), repeat=length))
    assert count_required_steps(np.array(units)) == next(len(path) for path in paths if collapse_path(path) == units)


@pytest.mark.parametrize(
    "changes", [{}, {"subsampling": 3, "bidirectional": False, "look_ahead": 2}, {"model": ("lstm", "conv")}]
)
def test_padding_does_not_change_posteriors(changes):
    network = Network(replace(SETTINGS, **changes), 4, 5).eval()
    random = np.random.default_rng(0)
    utterances = [(str(length), random.normal(size=(length, 4)).astype(np.float32)) for length in (1, 7, 0, 40, 12)]
    batched = infer_posteriors(network, utterances, lambda rows: rows.log_probs)
    single = infer_posteriors(network, utterances, lambda rows: rows.log_probs, group_size=1)
    for (key, actual), (_, expected) in zip(batched, single, strict=True):
        assert len(actual) == np.ceil(int(key) / network.subsampling)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_epoch_has_each_utterance_once_with_little_padding(cli):
    feats, _ = make_transcribed_frames(Path("ctc"), 200)
    sampler = create_sampler(replace(SETTINGS, batch_steps=300))
    batches = [sampler.plan_windows(update, slice(None)) for update in range(int(sampler.updates_per_epoch))]
    plans = [plan for batch in batches for plan in batch]
    assert sorted(span.key for plan in plans for span in plan.spans) == list(feats)
    assert sum(plan.frame_indices.size for plan in plans) < 1.05 * sum(plan.lengths.sum() for plan in plans)
    assert np.median([sum(plan.lengths.sum() for plan in batch) for batch in batches]) == pytest.approx(600, rel=0.15)
    assert {len(batch) for batch in batches} == {2}
    gpu_sampler = create_sampler(replace(SETTINGS, batch_steps=300), epoch_count=1e4, on_gpu=True)
    assert gpu_sampler.updates_per_epoch < sampler.updates_per_epoch / 4


def test_human_transcripts_are_repeated_and_decoded_ones_are_weighted(corpus):
    human_keys, decoded_keys = list(corpus[0])[:3], list(corpus[0])[3:]
    Path("weights").write_text("".join(f"{key} 0.25\n" for key in decoded_keys))
    sampler = create_sampler(replace(SETTINGS, batch_steps=10**5, labelled_share=0.5), Path("weights"))
    frame_counts, weights = Counter(), {}
    for plan in sampler.plan_windows(0, slice(None)):
        for span, weight in zip(plan.spans, plan.weights.ravel(), strict=True):
            frame_counts[span.key in human_keys] += span.frame_count
            weights[span.key in human_keys] = weight
    assert frame_counts[True] == pytest.approx(frame_counts[False], rel=0.15)
    assert weights[False] == pytest.approx(0.25 * weights[True])


def test_masks_cover_the_stated_fractions():
    settings = replace(SETTINGS, time_mask=0.3, channel_mask=0.2, dropout=0.4)
    augmenter = Augmenter(settings, {}, np.ones(50), Network(settings, 50, 3), 0)
    draws = augmenter.draw_values((1, 40, 400), np.random.default_rng(0))
    draws = type(draws)(*(None if values is None else torch.from_numpy(values[0]) for values in draws))
    is_masked = augmenter.augment_feats(torch.ones(40, 400, 50), draws)[0].numpy() == 0
    assert (is_masked.all(2).mean(), is_masked.all(0).mean()) == pytest.approx((0.3, 0.2), abs=0.04)
    dropout_masks = augmenter.gather_dropout_masks(draws).numpy()
    assert dropout_masks.shape[:2] == (200, 40)
    assert ((dropout_masks == 0).mean(), dropout_masks.mean()) == pytest.approx((0.4, 1), abs=0.02)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_pretrained_parameters_have_a_lower_rate(name):
    new, pretrained = torch.ones(3), torch.ones(3)
    optimizer = Optimizer([new], replace(SETTINGS, optimizer=name, pretrained_rate_scale=0.25), [pretrained])
    optimizer.set_hyperparameters(0.1, 0.9)
    optimizer.apply_gradient(torch.ones(6))
    assert (new < 0.99).all()
    torch.testing.assert_close(1 - pretrained, 0.25 * (1 - new))


def test_trained_model_spells_its_transcripts(cli, corpus):
    feats, texts = corpus
    cli(*TINY_CTC, "--dev=ctc", "trained")
    cli(*SHORT_CTC, "--dev=ctc", "untrained")
    cli("select-model", "untrained", "trained", "model")
    model = Model.read(Path("model"))
    assert (model.dev_accuracy, model.units) == (100, CtcUnits.read(Path("ctc")))
    assert json.loads(Path("model/model.json").read_text())["format_version"] == 2
    cli("dump-posteriors", "model", "scp:ctc/feats.scp", "ark:post.ark")
    reader = PosteriorReader("ark:post.ark")
    assert (reader.table.description["topology"], reader.timing) == ("ctc", (0.02, 0.0175))
    for key, posteriors in reader:
        assert len(posteriors.log_probs) == (len(feats[key]) + 1) // 2
        assert collapse_path(posteriors.get_best_classes()) == model.units.encode_words(texts[key].split())
    cli(*(flag for flag in SHORT_CTC if flag != "--units=ctc"), "--init=model", "--learning-rate=1e-9", "continued")
    np.testing.assert_allclose(read_weights("continued"), read_weights("model"), atol=1e-6)


def test_selected_model_keeps_its_decoder_which_can_be_tuned_again(cli, corpus):
    cli(*SHORT_CTC, "model")
    Path("model/ctc_decoder.json").write_text("{}")
    append_entry(Path("model"), "ctc_decoder.json", Entry("tune-ctc"))
    cli("select-model", "--or-first", "model", "selected")
    assert Path("selected/ctc_decoder.json").read_text() == "{}"
    assert list_replaced_files(Path("selected"), ["ctc_decoder.json"], "tune-ctc") == {"ctc_decoder.json"}
    assert "ctc" in cli("info", "selected").out


def test_frame_level_commands_refuse_ctc_posteriors(cli, corpus):
    cli(*SHORT_CTC, "model")
    cli("dump-posteriors", "model", "scp:ctc/feats.scp", "ark:dumped.ark")
    cli("copy-posteriors", "ark:dumped.ark", "ark:post.ark")
    ali = write_table("ali", {key: np.zeros(len(matrix), np.int32) for key, matrix in corpus[0].items()})
    for command in (
        ["score-frames", "ark:post.ark", ali],
        ["decode-phones", "ark:post.ark"],
        ["align-posteriors", "ark:post.ark", "ctc/text", "ark:aligned.ark"],
        ["train", "--role=student", "--feats=scp:ctc/feats.scp", "--posteriors=ark:post.ark", "student"],
    ):
        assert "post.ark: has CTC posteriors" in cli.expect_error(*command)


def test_unusable_utterances_are_skipped_and_counted(cli, corpus):
    Path("first").write_text(f"u002 {'ab ' * 100}\nu001\n")
    long_count = sum(len(matrix) > 80 for matrix in corpus[0].values())
    log = cli("train", "--text=first", *SHORT_CTC[1:], "--max-seconds=0.8", "model").err
    assert "whose transcripts have more units" in log
    assert f"skipped {long_count} utterances" in log
    kept = [matrix for key, matrix in corpus[0].items() if len(matrix) <= 80 and key != "u002"]
    assert Model.read(Path("model")).training["data_frames"] == sum(map(len, kept))
    assert "no utterance is usable" in cli.expect_error(*SHORT_CTC, "--max-seconds=0.01", "other")


@pytest.mark.parametrize("weight", ["-1", "nan", "high"])
def test_invalid_weight_names_its_line(cli, corpus, weight):
    Path("weights").write_text(f"u000 1\nu001 {weight}\n")
    assert f"weights:2: the weight '{weight}'" in cli.expect_error(*SHORT_CTC, "--weights=weights", "model")


def test_interrupted_run_resumes_to_same_weights(cli, corpus, monkeypatch):
    command = [*TINY_CTC, "--epochs=3", "--checkpoint-seconds=0"]
    cli(*command, "uninterrupted")
    save_state = Checkpoint.save_state

    def save_and_fail(checkpoint, progress):
        save_state(checkpoint, progress)
        if progress.update > 5:
            raise OSError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save_state", save_and_fail)
        cli.expect_error(*command, "model")
    assert "resuming" in cli(*command, "model").err
    assert (read_weights("model") == read_weights("uninterrupted")).all()


def test_two_ranks_give_the_weights_of_one(cli, corpus):
    for rank_count in (1, 2):
        cli(*SHORT_CTC, "--device=cpu", f"--ranks={rank_count}", f"model{rank_count}")
    np.testing.assert_allclose(read_weights("model2"), read_weights("model1"), atol=1e-5)
