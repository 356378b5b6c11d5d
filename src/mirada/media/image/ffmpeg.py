"""Decodes a still picture with FFmpeg, for the depths that Pillow refuses or misreads."""

from PIL import Image


def decoded_by_ffmpeg(codec: str, data: bytes, header: Image.Image) -> Image.Image:
    """`header` is the same file as Pillow has opened it."""
    import av  # It is slow to import, and other images do without it.

    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    # FFmpeg counts the padding of its rows, and would follow a second, larger frame header.
    decoder.options = {"max_pixels": str((header.width + 64) * (header.height + 64)), "err_detect": "explode"}
    decoder.thread_count = 1
    [frame] = decoder.decode(av.Packet(data))
    picture = Image.fromarray(frame.to_ndarray(format="rgba" if header.has_transparency_data else "rgb24"))
    picture.info["icc_profile"] = header.info.get("icc_profile")
    return picture
