"""Piper, a text-to-speech model, behind OpenAI's speech route. Argument: PORT."""

import io
import sys
import wave

from huggingface_hub import hf_hub_download
from piper import PiperVoice

from examples.serving import serve

VOICES = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


class Speaker:
    def __init__(self):
        model, config = hf_hub_download(VOICES, VOICE), hf_hub_download(VOICES, f"{VOICE}.json")
        self._voice = PiperVoice.load(model, config)

    def speak(self, body):
        sound = io.BytesIO()
        with wave.open(sound, "wb") as wav:
            wav.setparams((1, 2, self._voice.config.sample_rate, 0, "NONE", ""))
            for chunk in self._voice.synthesize(body["input"]):
                wav.writeframes(chunk.audio_int16_bytes)
        return sound.getvalue()


if __name__ == "__main__":
    serve(int(sys.argv[1]), {"/v1/audio/speech": Speaker().speak})
