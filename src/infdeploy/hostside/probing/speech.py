"""Builds the request that proves a model which turns speech into text."""

from __future__ import annotations

import io
import math
import wave

_BOUNDARY = "infdeploy-4f1c9a7e52d3b860"
CONTENT_TYPE = f"multipart/form-data; boundary={_BOUNDARY}"
_SAMPLES_A_SECOND, _PITCH_HZ, _LOUDNESS = 16000, 220, 3000


def transcription_form(model: str) -> bytes:
    """Returns a form with the model's name and a recording, which is one second of a hum."""
    opening = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; "
    fields = f'{opening}name="model"\r\n\r\n{model}\r\n'
    fields += f'{opening}name="file"; filename="hum.wav"\r\nContent-Type: audio/wav\r\n\r\n'
    return fields.encode() + _hum() + f"\r\n--{_BOUNDARY}--\r\n".encode()


def _hum() -> bytes:
    step = 2 * math.pi * _PITCH_HZ / _SAMPLES_A_SECOND
    samples = (int(_LOUDNESS * math.sin(step * number)) for number in range(_SAMPLES_A_SECOND))
    recording = io.BytesIO()
    with wave.open(recording, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(_SAMPLES_A_SECOND)
        writer.writeframes(b"".join(sample.to_bytes(2, "little", signed=True) for sample in samples))
    return recording.getvalue()
