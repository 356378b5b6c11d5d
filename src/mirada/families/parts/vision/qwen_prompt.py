"""The tokens with which Qwen's vision models, and those built on them, write media into a prompt."""

from mirada.core.media import MediaPlan

IMAGE = "<|image_pad|>"
VIDEO = "<|video_pad|>"
START = "<|vision_start|>"
END = "<|vision_end|>"
GROUNDING_TOKENS = (
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
)


def timed_groups(plan: MediaPlan, group: int) -> str:
    """A video as Qwen3-VL writes it: each `group` of frames is an image of its own, after its middle moment."""
    assert plan.timestamps is not None
    image = START + VIDEO * (plan.tokens // plan.units) + END
    spans = zip(plan.timestamps[::group], plan.timestamps[group - 1 :: group], strict=True)
    return "".join(f"<{(first + last) / 2:.1f} seconds>{image}" for first, last in spans)
