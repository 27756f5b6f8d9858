"""Commands that split a pretrained encoder and store its states."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from sslkd.cli.base import (
    PATH,
    apply_flags,
    define_command,
    device_option,
    get_device_name,
    make_settings_options,
    shard_option,
)
from sslkd.io.shards import Shard
from sslkd.models.frontends.options import EncoderOptions, StateArchiveOptions


@define_command("make-encoder", "--layers 3 --tuned-layers 2 openai/whisper-base exp/encoder")
@click.argument("name_or_dir")
@click.argument("encoder_dir", type=PATH)
@make_settings_options(EncoderOptions)
@click.option("--units", type=PATH, metavar="DIR", help="From make-units, for the probe.")
@click.option("--labelled", type=PATH, metavar="DATA_DIR", help="Audio and text that the probe is trained on.")
@click.option("--dev", type=PATH, metavar="DATA_DIR", help="Audio and text on which the probe compares the layers.")
@device_option
def make_encoder(name_or_dir: str, encoder_dir: Path, **flags: Any) -> None:
    """Split an encoder into frozen and fine-tuned layers.

    Without --layers, a small CTC probe is trained on each layer, and the dev loss selects among them.
    """
    from sslkd.models.frontends import encoder_directory, layer_probe

    options, probe_inputs = apply_flags(EncoderOptions(), flags), [flags[name] for name in ("units", "labelled", "dev")]
    probe = partial(layer_probe.compute_layer_losses, *probe_inputs) if all(probe_inputs) else None
    encoder_directory.make_encoder(name_or_dir, options, probe, encoder_dir, get_device_name(flags))


@define_command("encode-audio", "--speeds 0.9,1,1.1 exp/encoder exp/100/labelled exp/100/states")
@click.argument("encoder_dir", type=PATH)
@click.argument("data_dir", type=PATH)
@click.argument("output_dir_or_wspecifier")
@make_settings_options(StateArchiveOptions)
@device_option
@shard_option
def encode_audio(encoder_dir: Path, data_dir: Path, output_dir_or_wspecifier: str, shard: str, **flags: Any) -> None:
    """Store the states of an encoder's frozen layers.

    They are features for 'sslkd train', at the encoder's frame rate. An output directory gets feats.scp, and the text,
    utt2spk and utt2uniq of its utterances.
    """
    from sslkd.models.frontends import state_archives

    options, device = apply_flags(StateArchiveOptions(), flags), get_device_name(flags)
    state_archives.encode_audio(encoder_dir, data_dir, output_dir_or_wspecifier, options, Shard.parse(shard), device)
