"""Interlaced video, in which a frame is two fields: its even lines from one moment, and its odd lines from the next."""

import dataclasses

import av
import numpy as np
from av.filter import Graph

from mirada.media.memory import rule_out_memory
from mirada.media.video.scan import Scan


def without_second_fields(scan: Scan, frame_ticks: int) -> Scan:
    """H.264 may give each field a packet, in some frames or in all. A whole frame lasts `frame_ticks`."""
    is_field = np.diff(scan.pts) < 0.75 * frame_ticks
    if not is_field.any():
        return scan
    # In each run of short packets, every other one is a first field, and the packet after it is a second.
    indices = np.arange(len(is_field))
    run_starts = np.maximum.accumulate(np.where(is_field, 0, indices + 1))
    is_first_field = is_field & ((indices - run_starts) % 2 == 0)
    second_fields = scan.pts[1:][is_first_field]
    return dataclasses.replace(
        scan,
        pts=np.setdiff1d(scan.pts, second_fields),
        keyframes=np.setdiff1d(scan.keyframes, second_fields),
        last_ticks=frame_ticks,
    )


def deinterlaced(frame: av.VideoFrame, neighbour: av.VideoFrame) -> av.VideoFrame:
    """The first field fills in the second where the neighbour shows movement. What stands still keeps every line."""
    if (frame.width, frame.height, frame.format.name) != (neighbour.width, neighbour.height, neighbour.format.name):
        return frame
    graph = Graph()
    graph.threads = 1
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    try:
        graph.link_nodes(
            graph.add("buffer", f"{source}:colorspace={frame.colorspace}:range={frame.color_range}"),
            graph.add("yadif", "mode=send_frame_nospatial"),
            graph.add("buffersink"),
        ).configure()
        # The frame before is not decoded after a seek, so the one neighbour stands on both sides.
        for pushed in (neighbour, frame, neighbour):
            graph.vpush(pushed)
        graph.vpull()
        return graph.vpull()
    except av.FFmpegError:  # The filter takes no frame of under three lines.
        rule_out_memory(16 * frame.width * frame.height)
        return frame
