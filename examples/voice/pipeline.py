"""Speaks a chat model's answer into a WAV file, each sentence while the next is being written."""

import argparse
import io
import sys
import time
import wave
from pathlib import Path

import fabric
from examples.stack import private_fabric
from fabric.pipeline import Model, Service

POOLS = {"speech": "/v1/audio/speech"}

pipeline = (
    fabric.Pipeline("voice")
    .add("answer", Model("chat"))
    .add("speak", Service("/v1/audio/speech", model="speech"), before=lambda said: {"input": said["text"]})
    .flow_to("answer", "speak", by_sentence=True)
)


def join(clips):
    """One WAV file from several."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as joined:
        for number, clip in enumerate(clips):
            with wave.open(io.BytesIO(clip)) as wav:
                if number == 0:
                    joined.setparams(wav.getparams())
                joined.writeframes(wav.readframes(wav.getnframes()))
    return sound.getvalue()


def main():
    parser = argparse.ArgumentParser("examples/run voice", description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--output", type=Path, default="answer.wav", help="by default answer.wav")
    args = parser.parse_args()
    if args.output.is_dir() or not args.output.parent.is_dir():
        sys.exit(f"--output must name a file in a folder that exists, not {args.output}")

    with private_fabric(["examples.voice.services"], POOLS) as client:
        began, written, spoken = time.monotonic(), 0, []
        with pipeline.stream({"text": args.question}, client=client, max_tokens=300, temperature=0) as parts:
            for part in parts:
                if part.step == "answer":
                    print(part.data["text"], end="", flush=True)
                    written = time.monotonic() - began
                else:  # here a player would queue part.data["content"]
                    spoken.append(time.monotonic() - began)
            outputs = parts.result()
    print(flush=True)
    if not spoken:
        sys.exit("The model said nothing.")
    args.output.write_bytes(join(outputs["speak"]["content"]))
    print(
        f"The first of {len(spoken)} sentences was spoken after {spoken[0]:.1f} s, "
        f"and the answer ended after {written:.1f} s. Wrote {args.output}.",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
