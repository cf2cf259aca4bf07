"""A complete description of one client's model, without its weights or torch."""

from pydantic import BaseModel, ConfigDict

from fedsap_app.data.pixels import Shape


class Tuning(BaseModel):
    """Low-rank adapters in the last `blocks` of a vision transformer's `depth`."""

    model_config = ConfigDict(frozen=True)

    rank: int
    depth: int
    blocks: int
    activations: tuple[int, int]  # Tokens and width, between two blocks.
    layers: tuple[tuple[str, int, int], ...]  # A block's linear layers: name, inputs, outputs.
    reads_patches: bool = False  # Whether part prototypes follow the last block.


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
    means_tokens: bool = False  # Whether the feature is the mean over tokens, and not the first.
    tuning: Tuning | None = None
    patches: int = 0  # Of an image, if the features are read from them with part prototypes.
    precision: str = "float32"  # `model.precision`, for the part that never changes.

    @property
    def is_precomputed(self) -> bool:
        """Whether the encoder begins with a part that never changes, and is run only once."""
        return self.frozen and not (self.tuning and self.tuning.blocks == self.tuning.depth)

    @property
    def has_parts(self) -> bool:
        """Whether part prototypes make the features, behind a frozen encoder or a tuned one."""
        return bool(self.patches or (self.tuning and self.tuning.reads_patches))

    @property
    def token_dim(self) -> int:
        assert self.backbone_dim is not None
        return self.backbone_dim

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one training example: pixels, or what the frozen part makes of them."""
        if not (self.is_precomputed and self.backbone_dim):
            return self.shape
        if self.patches:  # These stay on disk.
            return (0,)
        return self.tuning.activations if self.tuning else (self.backbone_dim,)

    def tuned_in(self, blocks: str | None) -> "Blueprint":
        """Return this blueprint with the tuned `blocks` that the run has settled on."""
        if self.tuning is None or blocks is None:
            return self
        count = self.tuning.depth if blocks == "all" else min(int(blocks), self.tuning.depth)
        return self.model_copy(update={"tuning": self.tuning.model_copy(update={"blocks": count})})
