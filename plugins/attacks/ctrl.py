from pydantic import Field

from trojbench_plugins.components.triggers.chroma import ChromaAttack


class Ctrl(ChromaAttack):
    """Adds two waves in the colour channels of YUV to images of the target class, and keeps their labels."""

    title = "CTRL"
    citation = "Li, Pang, Xi, Du, Ji, Yao and Wang, An Embarrassingly Simple Backdoor Attack on Self-supervised Learning, ICCV 2023"  # noqa: E501
    goals = ("all-to-one",)
    published = {"magnitude": 100, "rate": 0.01}
    to_rgb = ((0, 1.14), (-0.396, -0.581), (2.029, 0))

    rate: float | None = Field(0.1, gt=0, le=1)
    """The share of the images in `base` to poison."""
    magnitude: float = Field(100, gt=0)
    """The amount added to each of the trigger's DCT coefficients, for pixels from 0 to 255."""

    @property
    def keeps_labels(self) -> bool:
        return True
