"""The overrides that a pipeline preset applies, by YAML section, to each role's settings in `sslkd train`."""

from typing import Any

_STRIDED_BLSTM = {"stride": 2, "bidirectional": True, "look_ahead": 0}
_AUGMENTATION = {"dropout": 0.1, "noise": 0.3, "warp": 0.05, "stretch": 0.2, "mixup": 0.3, "augment_passes": 3}
_GENERATION = _STRIDED_BLSTM | _AUGMENTATION | {"noise": 0.4, "time_mask": 0.15, "time_mask_steps": 10}
_GENERATION |= {"effort": 3, "batch_size": 32, "chunk": 96, "learning_rate": 0.005, "labelled_share": 0.3}
# Without sharpened targets, each generation is less confident than the one before.
_GENERATION |= {"sharpness": 2.5}
PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "default": {
        "generations": 5,
        "first_pass": {"stride": 3, "layers": 2, "effort": 4},
        "teacher": {"model": "lstm,lstm,lstm", "effort": 10},
        "generation": _GENERATION,
    },
    "paper": {
        "generations": 1,
        "generation": {"bidirectional": True},
        "graph": {"time_edges": False},
        "fisher": {"project": False},
        "hlda": {"labels": "gaussians"},
    },
}
# A variant replaces its preset's overrides if the setting that it is named after is set.
PRESET_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        # A pretrained teacher's targets are accurate enough for the student to gain from longer training.
        "teacher_encoder": {
            "generations": 1,
            "teacher": {"stride": 1, "layers": 1, "effort": 4, "noise": 0.8, "weight_decay": 0.5},
            "generation": _GENERATION,
            "student": {"effort": 30, "match_priors": False},
        },
    },
}

_MLP = {"model": "mlp", "layers": 1, "hidden": 2000, "bidirectional": True, "look_ahead": 0, "effort": 3}
_MLP |= {"learning_rate": 0.003, "dropout": 0.1, "noise": 0.2, "mixup": 0, "augment_passes": 0}
_ROUND: dict[str, Any] = (
    _STRIDED_BLSTM
    | _AUGMENTATION
    | {"epochs": 2.5, "learning_rate": 0.005, "labelled_share": 0.25, "augment_passes": 0}
)
_ROUND |= {"optimizer": "adamw", "batch_size": 32, "match_priors": False, "mixup": 0}
_MMI = {"mmi": 1, "learning_rate": 0.002, "dropout": 0.2, "mixup": 0, "augment_passes": 0}
# These start from their role's default under either preset.
METHOD_NETWORK_OVERRIDES = {
    "mlp": _MLP,
    "sssae": _MLP | {"context": 5, "reconstruction": 1, "labelled_share": 0.5, "effort": 1},
    "recogniser": {"effort": 10},
    "round": _ROUND,
    "recogniser_mmi": _MMI | {"effort": 1.6},
    "round_mmi": _ROUND | _MMI | {"epochs": 0.6, "labelled_share": 0.5},
}

# These start from their role's CTC settings.
CTC_NETWORK_OVERRIDES: dict[str, dict[str, Any]] = {
    "ctc_seed": {},
    "ctc_round": {"epochs": 3, "labelled_share": 0.15},
    "ctc_baseline": {},
    "ctc_student": {},
}

# With batches this small, Muon's own arithmetic would take much of the time.
_DEMO_UPDATES = {"optimizer": "adamw", "batch_steps": 500, "learning_rate": 0.006}
# Less training than on real speech, to keep the demo short.
DEMO_OVERRIDES = {
    "budgets": "5",
    "generations": 1,
    "baseline": {"effort": 12},
    "teacher": {"model": "lstm", "effort": 12},
    "student": {"effort": 4},
    "selftrain": {"rounds": 2},
    "ctc": {"rounds": 1},
    "ctc_seed": {"hidden": 96, "layers": 4, "epochs": 20, "batch_steps": 700, "learning_rate": 0.005},
    "ctc_round": {"epochs": 3, "batch_steps": 700, "learning_rate": 0.004},
    "ctc_student": {"hidden": 96, "layers": 5, "epochs": 6} | _DEMO_UPDATES,
    "ctc_baseline": {"epochs": 15} | _DEMO_UPDATES,
}
# Letters take more labels to learn than timed phones do.
WORD_DEMO_BUDGET = "25"
