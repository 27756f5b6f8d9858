"""The peers: what a careful user would write in plain PyTorch and kaldiio. Each runs as a command of its own."""

import random
import sys
import time
from itertools import batched

import kaldiio
import numpy as np


def create_network(role, dimension, classes):
    import torch

    class Lstm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(dimension, 96, 3, bidirectional=role == "teacher")
            self.output = torch.nn.Linear(192 if role == "teacher" else 96, classes)

        def forward(self, feats):
            return self.output(self.lstm(feats)[0])

    return Lstm()


def train_network(role, feats_scp, targets_scp, classes):
    """Train for one epoch on data in memory, in padded batches of 16 utterances of similar length."""
    import torch
    from torch.nn import functional
    from torch.nn.utils.rnn import pad_sequence

    feats, targets = (dict(kaldiio.load_scp_sequential(path)) for path in (feats_scp, targets_scp))
    keys = sorted(feats, key=lambda key: -len(feats[key]))
    batches = []
    for group in batched(keys, 16):
        # Labels are shifted by 1, so that padding becomes the ignored index.
        target = [torch.tensor(np.exp(targets[key]) if role == "student" else targets[key] + 1) for key in group]
        batches.append((pad_sequence([torch.tensor(feats[key]) for key in group]), pad_sequence(target).flatten(0, 1)))
    model = create_network(role, feats[keys[0]].shape[1], int(classes))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    start = time.perf_counter()
    random.shuffle(batches)
    for inputs, target in batches:
        logits = model(inputs).flatten(0, 1)
        loss = functional.cross_entropy(logits, target if role == "student" else target.long() - 1, ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"at {sum(map(len, feats.values())) / (time.perf_counter() - start):.0f} frames/s", file=sys.stderr)


def dump_posteriors(role, feats_scp, classes, output):
    """One utterance at a time."""
    import torch

    model = None
    with torch.inference_mode(), kaldiio.WriteHelper(f"ark,scp:{output}.ark,{output}.scp") as writer:
        for key, feats in kaldiio.load_scp_sequential(feats_scp):
            model = model or create_network(role, feats.shape[1], int(classes))
            writer(key, model(torch.tensor(feats)[:, None])[:, 0].log_softmax(1).numpy())


def encode_audio(name, layer, wav_scp, output):
    """Whisper's encoder on one utterance at a time, with a linear head on one layer."""
    import soundfile
    import torch
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    head = torch.nn.Linear(encoder.config.d_model, 40)
    with torch.inference_mode(), kaldiio.WriteHelper(f"ark:{output}") as writer, open(wav_scp) as lines:
        for key, path in map(str.split, lines):
            samples, rate = soundfile.read(path, dtype="float32")
            inputs = extractor(samples, sampling_rate=rate, return_tensors="pt")
            states = encoder(**inputs, output_hidden_states=True).hidden_states[int(layer)][0]
            writer(key, head(states[: len(samples) // 320]).log_softmax(1).numpy())


if __name__ == "__main__":
    {"train": train_network, "dump": dump_posteriors, "encode": encode_audio}[sys.argv[1]](*sys.argv[2:])
