"""Which networks can run on a stream. Importing this module does not import PyTorch."""

from sslkd.config import format_value
from sslkd.errors import UserError
from sslkd.models.storage import Model

_LSTM_SETTINGS = {"model": ("lstm",), "bidirectional": False, "stride": 1, "subsampling": 1}
_WORD_STUDENT_HINT = "use ctc-student from --methods ctc, or retrain with model=causal-conv on log-mel features"


def check_streamable(model: Model) -> None:
    """Raise UserError, naming the settings to change, unless `model` is one causal body on stored features."""
    if model.topology == "ctc" and model.settings.model != ("lstm",):
        check_word_streamable(model)
        return
    if model.frontend.input_kind != "features":
        raise UserError("a pretrained encoder cannot stream; use the student, or retrain without --teacher-encoder")
    actual = vars(model.settings)
    if names := [name for name, value in _LSTM_SETTINGS.items() if actual[name] != value]:
        actual_text, required_text = (
            " ".join(f"{name}={format_value(settings[name])}" for name in names)
            for settings in (actual, _LSTM_SETTINGS)
        )
        problem = f"streaming requires a single unidirectional LSTM with stride 1, but the model has {actual_text}"
        raise UserError(f"{problem}; use the student, or retrain with {required_text}")


def check_word_streamable(model: Model) -> None:
    """Raise UserError, naming the setting to change, unless `model` is a causal-conv model trained by CTC."""
    if model.topology != "ctc":
        raise UserError("streaming words requires criterion=ctc; use ctc-student from --methods ctc")
    if not model.settings.is_causal_conv:
        raise UserError(f"model={format_value(model.settings.model)} cannot stream words; {_WORD_STUDENT_HINT}")
