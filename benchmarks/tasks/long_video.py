"""Time and peak memory to probe a video and decode eight frames, for a minute and for an hour.

    python benchmarks/tasks/long_video.py [--size 640x360] [--keyint 250] [--runs 5]

Each measurement has a process of its own. Time leaves out the imports, and memory includes them. Linux only.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from mirada.core.media import Size
from mirada.media.dummy import dummy_image
from mirada.media.video.opening import open_video

FPS, FRAMES = 30, 8
LENGTHS = {"minute": 60, "hour": 3600}


def write_scene(path: Path, size: Size, count: int) -> None:
    """One group of pictures, from a camera that pans."""
    scene = dummy_image(size)
    with av.open(path, "w") as out:
        options = {"preset": "veryfast", "x264-params": f"keyint={count}:scenecut=0"}
        stream = out.add_stream("libx264", FPS, options=options, width=size.width, height=size.height)
        for number in range(count):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, 2 * number, axis=1), "rgb24")))
        out.mux(stream.encode())


def write_looped(scene: Path, path: Path, seconds: int) -> None:
    with av.open(scene) as source, av.open(path, "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        length = sum(packet.duration for packet in packets)
        for lap in range(round(seconds * FPS / len(packets))):
            for old in packets:
                new = av.Packet(bytes(old))
                new.pts, new.dts, new.duration = old.pts + lap * length, old.dts + lap * length, old.duration
                new.stream, new.time_base, new.is_keyframe = stream, old.time_base, old.is_keyframe
                out.mux(new)


def measure(path: Path) -> dict[str, float]:
    start = time.perf_counter()
    video = open_video(path)
    probed, times = time.perf_counter(), video.probe.times
    # Moved by eighths of a group, so that at both lengths the frames are equally far from their keyframes.
    group = int(path.stem)
    keys = np.arange(FRAMES) * (len(times) // group) // FRAMES * group
    for _ in video.frames(times[keys + np.arange(FRAMES) * group // FRAMES]):
        pass
    end = time.perf_counter()
    # Unlike getrusage, this does not inherit the parent's peak.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    return {"probe": probed - start, "total": end - start, "peak": peak}


def median_of(path: Path, runs: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", str(path)]
    results = [json.loads(subprocess.check_output(command)) for _ in range(runs)]
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="640x360")
    parser.add_argument("--keyint", type=int, default=250, help="frames between keyframes; 250 is x264's default")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    print(f"H.264, {options.size}, {FPS} fps, a keyframe every {options.keyint}; median of {options.runs}")
    with tempfile.TemporaryDirectory() as folder:
        scene = Path(folder, "scene.mp4")
        write_scene(scene, Size(*map(int, options.size.split("x"))), options.keyint)
        for container in ("mp4", "mkv"):
            path, results = Path(folder, f"{options.keyint}.{container}"), []
            for name, seconds in LENGTHS.items():
                write_looped(scene, path, seconds)
                results.append(result := median_of(path, options.runs))
                print(
                    f"{container} {name:6} {path.stat().st_size / 2**20:6.1f} MiB file: {result['total']:.3f} s "
                    f"(probe {result['probe']:.3f} s), peak {result['peak']:.0f} MiB"
                )
            time_ratio, peak_ratio = (results[1][key] / results[0][key] for key in ("total", "peak"))
            print(f"{container} hour / minute: {time_ratio:.2f}x the time, {peak_ratio:.2f}x the memory")


if __name__ == "__main__":
    main()
