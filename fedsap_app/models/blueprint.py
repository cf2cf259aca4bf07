"""A complete description of one client's model, without its weights or torch."""

from pydantic import BaseModel, ConfigDict

from fedsap_app.data.pixels import Shape


class Blueprint(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    features: int | None = None  # None keeps the architecture's own width.
    frozen: bool = False
    adapter: int = 0
    cosine_head: bool = False
    backbone_dim: int | None = None  # Set for encoders from the Hub, and for frozen ones.
    weights_digest: str | None = None  # Set unless the encoder starts afresh.

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One training example: pixels, or a frozen encoder's features."""
        return (self.backbone_dim,) if self.frozen and self.backbone_dim else self.shape
