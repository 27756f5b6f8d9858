"""Synthetic speech from eSpeak NG, with the sample at which each phoneme starts."""

import ctypes
from typing import Any

import numpy as np

from sslkd.errors import UserError, require_extra

_SYNCHRONOUS, _PHONEME_EVENTS, _DO_NOT_EXIT = 2, 0x1, 0x8000
_UTF8_WITH_END_PAUSE, _CHARACTER_POSITION = 0x1001, 1
_RATE, _PITCH = 1, 3
_PHONEME_EVENT = 7


class _EventId(ctypes.Union):
    _fields_ = (("pointer", ctypes.c_void_p), ("phoneme", ctypes.c_char * 8))


class _Event(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("type", "message", "text_position", "length", "milliseconds", "sample")),
        ("user_data", ctypes.c_void_p),
        ("id", _EventId),
    )


_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event))


class Synthesizer:
    """A ctypes binding of the eSpeak NG library, with a fixed random seed."""

    def __init__(self) -> None:
        with require_extra("demo"):
            import espeakng_loader
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data_path = espeakng_loader.get_data_path()
        self.sample_rate = self._library.espeak_Initialize(
            _SYNCHRONOUS, 0, data_path.encode(), _PHONEME_EVENTS | _DO_NOT_EXIT
        )
        if self.sample_rate <= 0:
            raise UserError(f"eSpeak NG could not read its data in {data_path}")
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(1))
        self._samples: list[bytes] = []
        self._phonemes: list[tuple[int, str]] = []
        self._callback = _Callback(self._receive_samples)
        self._library.espeak_SetSynthCallback(self._callback)

    def _receive_samples(self, samples: Any, count: int, events: Any) -> int:
        self._samples.append(ctypes.string_at(samples, 2 * count) if count > 0 else b"")
        for event in events:
            if not event.type:
                break
            if event.type == _PHONEME_EVENT:
                self._phonemes.append((event.sample, event.id.phoneme.decode()))
        return 0

    def synthesize_speech(
        self, text: str, voice: str, words_per_minute: int, pitch: int
    ) -> tuple[np.ndarray, list[tuple[int, str]]]:
        """Return int16 samples at `sample_rate`, and the (start sample, name) of each phoneme."""
        self._samples, self._phonemes = [], []
        if self._library.espeak_SetVoiceByName(f"en-us+{voice}".encode()):
            raise UserError(f"eSpeak NG has no voice '{voice}'; reinstall espeakng-loader")
        self._library.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        encoded = text.encode()
        size = ctypes.c_size_t(len(encoded) + 1)
        self._library.espeak_Synth(encoded, size, 0, _CHARACTER_POSITION, 0, _UTF8_WITH_END_PAUSE, None, None)
        return np.frombuffer(b"".join(self._samples), np.int16), self._phonemes
