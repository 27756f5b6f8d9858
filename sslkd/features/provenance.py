"""Feature provenance: the processing steps, which are propagated through archive descriptions to models.

The keys of `PostprocessOptions` describe one pass of CMVN, deltas, splicing and a transform, in that order. Any other
operation, and all that follow it, are listed in `extra_steps`.
"""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from sslkd.errors import UserError
from sslkd.features.context import DELTA_WINDOW
from sslkd.features.options import PostprocessOptions
from sslkd.io.description import get_row_description

Description = dict[str, Any]

_UNPROCESSED = asdict(PostprocessOptions(cmvn="none", norm_vars=False, deltas=0))
_STEP_ORDER = ("cmvn", "deltas", "splice", "transform")


def _add_step(description: Description, step: str, settings: dict[str, Any], is_standard: bool = True) -> Description:
    """`is_standard` is false for `settings` that `PostprocessOptions` cannot express."""
    # An encoder's states are computed again from the audio, which would leave this step out.
    if "features" not in description or "encoder" in description:
        return get_row_description(description)
    features = _UNPROCESSED | description["features"]
    is_in_order = all(features[name] == _UNPROCESSED[name] for name in _STEP_ORDER[_STEP_ORDER.index(step) :])
    if is_standard and is_in_order and "extra_steps" not in features:
        features |= settings
    else:
        summary = " ".join(f"{name}={value}" for name, value in settings.items())
        features["extra_steps"] = [*features.get("extra_steps", []), summary]
    return get_row_description(description) | {"features": features}


def record_cmvn(description: Description, group: str, norm_vars: bool) -> Description:
    """Return the description after normalising over `group`, one of the choices of `PostprocessOptions.cmvn`."""
    if group == "none":
        return description
    updated = _add_step(description, "cmvn", {"cmvn": group, "norm_vars": norm_vars})
    return updated | {key: description[key] for key in ("layout",) if key in description}


def record_deltas(description: Description, order: int, window: int = DELTA_WINDOW) -> Description:
    """Return the description after appending deltas up to `order`, over `window` frames on each side."""
    if not order:
        return description
    settings = {"deltas": order} | ({} if window == DELTA_WINDOW else {"delta_window": window})
    return _add_step(description, "deltas", settings, is_standard=window == DELTA_WINDOW)


def record_splice(description: Description, left: int, right: int) -> Description:
    """Return the description after splicing `left` and `right` frames."""
    if not left + right:
        return description
    return _add_step(description, "splice", {"splice": left if left == right else f"{left},{right}"}, left == right)


def record_transform(description: Description, matrix: np.ndarray) -> Description:
    """Return the description after applying `matrix`, which the layout holds so that a model can apply it again."""
    updated = _add_step(description, "transform", {"transform": hash_transform(matrix)})
    return updated | ({"layout": {"transform": matrix.tolist()}} if "features" in updated else {})


def record_postprocessing(
    description: Description, options: PostprocessOptions, transform: np.ndarray | None
) -> dict[str, Any]:
    """Return the `features` settings after finish-feats, for features that were processed before."""
    description = record_cmvn(description, options.cmvn, options.norm_vars)
    description = record_splice(record_deltas(description, options.deltas), options.splice, options.splice)
    if transform is not None:
        description = record_transform(description, transform)
    return description.get("features", {"kind": "given"} | asdict(options))


def hash_transform(matrix: np.ndarray) -> str:
    """Return the digest that identifies a transform by its values, whatever its file's path."""
    return hashlib.sha256(matrix.tobytes()).hexdigest()[:16]


def find_mismatch(model_description: Description, input_description: Description) -> tuple[str, Any, Any] | None:
    """Return the first setting that differs, as (name, model's value, input's value), or None."""
    settings = []
    for description in (model_description, input_description):
        features = description.get("features", {})
        if features.get("kind", "given") == "given":
            return None
        merged = features | {name: features.get(name, value) for name, value in _UNPROCESSED.items()}
        merged["norm_vars"] &= merged["cmvn"] != "none"
        settings.append(merged | {"extra_steps": "; ".join(features.get("extra_steps", ["none"]))})
    expected, actual = settings
    mismatched_names = (name for name in expected if name in actual and expected[name] != actual[name])
    return next(((name, expected[name], actual[name]) for name in mismatched_names), None)


def check_feature_settings(model_settings: dict[str, Any], input_settings: dict[str, Any], input_name: str) -> None:
    """Raise UserError if the `features` settings of the table `input_name` differ from a model's training features."""
    if mismatch := find_mismatch({"features": model_settings}, {"features": input_settings}):
        name, expected, actual = mismatch
        problem = f"{name} is {actual}, but the model was trained with {expected}"
        raise UserError(f"{input_name}: {problem}; use the same feature options")
