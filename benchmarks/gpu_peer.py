"""A student in plain PyTorch, tuned for a GPU: python benchmarks/gpu_peer.py EXP BUDGET CONFIGURATION...

A configuration is UTTERANCES,PRECISION,EPOCHS. The data is held on the GPU in padded, length-bucketed batches for
cuDNN, and the optimizer is fused AdamW. The network, targets, noise and schedule are those of sslkd's student.
"""

import random
import sys
import time
from pathlib import Path

import kaldiio
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

LOOK_AHEAD, NOISE, LEARNING_RATE = 5, 0.2, 0.01


def read_table(path):
    return {key: torch.tensor(value) for key, value in kaldiio.load_scp_sequential(str(path))}


def create_batches(feats, targets, utterance_count, padding_value):
    keys = sorted(feats, key=lambda key: len(feats[key]))
    groups = [keys[first : first + utterance_count] for first in range(0, len(keys), utterance_count)]
    return [
        (
            pad_sequence([torch.cat([feats[key], feats[key][-1:].expand(LOOK_AHEAD, -1)]) for key in group]).cuda(),
            pad_sequence([targets[key] for key in group], padding_value=padding_value).cuda(),
        )
        for group in groups
    ]


def train_student(batches, dev_batches, use_fp16, epoch_count):
    """Return the dev accuracy in per cent, and the seconds in the training loop."""
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(batches[0][0].shape[2], 96, 3).cuda()
    output = torch.nn.Linear(96, batches[0][1].shape[2]).cuda()
    parameters = [*lstm.parameters(), *output.parameters()]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, epoch_count * len(batches), pct_start=0.15, anneal_strategy="linear"
    )
    scaler = torch.amp.GradScaler(enabled=use_fp16)
    start = time.perf_counter()
    for epoch in range(epoch_count):
        for feats, targets in random.Random(epoch).sample(batches, len(batches)):
            with torch.autocast("cuda", torch.float16, enabled=use_fp16):
                logits = output(lstm(feats + NOISE * torch.randn_like(feats))[0][LOOK_AHEAD:])
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(0, 1))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        pairs = [(output(lstm(feats)[0][LOOK_AHEAD:]).argmax(2), labels) for feats, labels in dev_batches]
    correct_count = sum((best == labels).sum().item() for best, labels in pairs)
    return 100 * correct_count / sum((labels >= 0).sum().item() for _, labels in pairs), seconds


def main(exp, budget, *configurations):
    exp = Path(exp)
    feats, dev_feats = (read_table(exp / f"sets/{name}/feats.scp") for name in ("train", "dev"))
    deviation = torch.cat(list(feats.values())[::10]).std(0)
    feats, dev_feats = ({key: rows / deviation for key, rows in table.items()} for table in (feats, dev_feats))
    targets = {key: rows.softmax(1) for key, rows in read_table(exp / budget / "post/post.scp").items()}
    for key, labels in read_table(exp / budget / "labelled/ali.scp").items():
        is_labelled = labels >= 0
        targets[key][is_labelled] = functional.one_hot(labels[is_labelled].long(), targets[key].shape[1]).float()
    dev_batches = create_batches(dev_feats, read_table(exp / "sets/dev/ali.scp"), 256, -1)
    for configuration in configurations:
        utterance_count, precision, epoch_count = configuration.split(",")
        batches = create_batches(feats, targets, int(utterance_count), 0)
        accuracy, seconds = train_student(batches, dev_batches, precision == "fp16", int(epoch_count))
        print(f"{configuration}: dev accuracy {accuracy:.2f}%, {seconds:.2f} s in the loop", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
