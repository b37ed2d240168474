"""Videos whose frames show their own number, as a row of black and white bars."""

from fractions import Fraction

import av
import numpy as np

BITS, BAR, HEIGHT = 10, 8, 48
WIDTH = BITS * BAR


def picture_of(number):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for bit in range(BITS):
        pixels[: HEIGHT // 2, bit * BAR : (bit + 1) * BAR] = 255 * (number >> bit & 1)
    return pixels


def numbers_in(frames):
    bars = np.asarray(frames)[:, HEIGHT // 4, BAR // 2 :: BAR, 1] > 127
    return (bars @ (1 << np.arange(BITS))).tolist()


def write_film(
    path, count=100, rate=25, codec="libx264", milliseconds=None, first=0, muxer=None, prepare=None, **options
):
    """`milliseconds` gives each frame its own time. `first` is the first frame's timestamp, in frames."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "12", **options})
        stream.width, stream.height = WIDTH, HEIGHT
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        tick = Fraction(1, 1000) if milliseconds else 1 / Fraction(rate)
        stream.codec_context.time_base = tick
        if prepare:
            prepare(container, stream)
        for number, stamp in enumerate(milliseconds or range(first, first + count)):
            frame = av.VideoFrame.from_ndarray(picture_of(number), format="rgb24")
            frame.pts, frame.time_base = stamp, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)
