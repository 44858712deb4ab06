"""Finds the pitch of clips in tar shards, in batches of similar duration. It needs no extra.

    python examples/audio_shards.py clips

It writes clips/pitches.csv, in the order of the manifest.
"""

import argparse
import csv
import io
import json
import tarfile
import wave
from pathlib import Path
from typing import Any

import numpy as np

import dataworkers as dw

RATE = 8000


def write_shards(folder: Path, shards: int = 8, clips: int = 25) -> None:
    """Clip n is a tone of 200 + 10 n Hz, which lasts between 0.2 and 2 seconds."""
    durations = np.random.default_rng(0).uniform(0.2, 2, shards * clips)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for number in range(shard * clips, (shard + 1) * clips):
                times = np.arange(0, durations[number], 1 / RATE)
                tone = 20_000 * np.sin(2 * np.pi * (200 + 10 * number) * times)
                data = io.BytesIO()
                with wave.open(data, "wb") as file:
                    file.setparams((1, 2, RATE, 0, "NONE", ""))
                    file.writeframes(tone.astype(np.int16).tobytes())
                member = tarfile.TarInfo(f"clip{number}.wav")
                member.size = data.tell()
                archive.addfile(member, io.BytesIO(data.getvalue()))


def write_manifest(folder: Path) -> None:
    """A line for each clip, with its place and its duration, as speech corpora have."""
    with (folder / "manifest.jsonl").open("w") as manifest:
        for shard in sorted(folder.glob("*.tar")):
            with tarfile.open(shard) as archive:
                for member in archive:
                    clip = {"key": member.name.removesuffix(".wav"), "shard": str(shard)}
                    place = {"offset": member.offset_data, "seconds": member.size / 2 / RATE}
                    print(json.dumps(clip | place), file=manifest)


def decode(clip: dict[str, Any]) -> dict[str, Any]:
    with open(clip["shard"], "rb") as shard:
        shard.seek(clip["offset"])
        with wave.open(shard) as file:
            frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return {"audio": frames.astype(np.float32) / 2**15, "key": clip["key"]}


def pitches(audio: dw.Padded) -> Any:
    """The model: each row's loudest frequency, to the nearest 10 Hz."""
    spectra = np.abs(np.fft.rfft(audio.values))
    return np.fft.rfftfreq(audio.values.shape[1], 1 / RATE)[spectra.argmax(1)].round(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(folder)
    write_manifest(folder)

    # The manifest's durations choose the batches, so no clip is decoded before its turn.
    clips = list(dw.formats.jsonl(folder / "manifest.jsonl"))
    buckets = dw.Buckets([clip["seconds"] for clip in clips], max_tokens=8.0, max_rows=16)
    results, real, padded = {}, 0, 0
    for batch, info in dw.Loader(clips, map=decode, batching=buckets).with_info():
        audio = batch["audio"]
        for index, key, pitch in zip(info.indices, batch["key"], pitches(audio), strict=True):
            results[index] = key, int(pitch)
        real, padded = real + audio.lengths.sum(), padded + audio.values.size

    with (folder / "pitches.csv").open("w", newline="") as file:
        csv.writer(file).writerows(results[index] for index in range(len(clips)))
    print(f"{len(results)} clips, with {1 - real / padded:.0%} padding")


if __name__ == "__main__":
    main()
