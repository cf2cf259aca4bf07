"""Every setting but the methods' options, with its type, range, default and meaning."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedsap_app.common.errors import suggest
from fedsap_app.config.plugins import is_import_path
from fedsap_app.config.registry import DEFAULT
from fedsap_app.config.section import Channels, Names, Section, Window, check_layout, matches

ARCHITECTURES = ("cnn-bn", "cnn", "cnn-wide", "lenet", "resnet18")
PRETRAINED_PREFIXES = ("timm/", "hf/")
PATCH_ENCODERS = tuple(f"hf/facebook/dinov2-{size}" for size in ("small", "base", "large"))
MAX_CLIENTS = 10_000

Augmentation = Literal["none", "shift", "flip-shift"]
Device = Literal["auto", "cpu", "cuda"]
Address = Annotated[str, matches("ray-address", r"[\w.\[\]:-]+:[0-9]+", "HOST:PORT")]
Blocks = Annotated[
    str,
    BeforeValidator(str),
    matches("model.tuned-blocks", "all|[1-9][0-9]{0,2}", "a number, or all"),
]
TaskName = Literal["single-label", "multi-label"]
Layout = Annotated[str, AfterValidator(check_layout)]
Custom = str | bool | float | None


class PrivacySettings(Section):
    secure_sum: bool | None = None
    """The server sees only the total of the uploads. Unless it is set, it is on for real sites
    wherever the method allows."""
    whole_matrix: bool = False
    """`fedlda` and `fedsap-tuned` send their whole matrix in place of a low-rank one."""
    epsilon: float | None = Field(None, ge=0.001, le=10**6)
    """The ε of differential privacy, for each patient or image."""
    delta: float = Field(1e-5, ge=1e-15, le=0.01)
    """The δ of differential privacy."""
    shared_noise: bool = False
    """Simulated clients share the noise inside a secure sum. Real sites go by their policies."""

    @property
    def is_noisy(self) -> bool:
        return self.epsilon is not None

    @property
    def is_on(self) -> bool:
        return bool(self.secure_sum) or self.is_noisy


class TargetSettings(Section):
    classes: Names = Field((), alias="class")
    """The class that a threshold is set for. With several labels, the default is all of them."""
    normal: str | None = None
    """The class that means "nothing found". Results then show missed findings and false alarms."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of the class's cases that its threshold should find."""
    specificity: float | None = Field(None, gt=0, lt=1)
    """The share of the other cases that it should let pass. Set this or `sensitivity`."""

    @property
    def level(self) -> float | None:
        """The share that is aimed at. None without a target."""
        return self.sensitivity or self.specificity

    @property
    def measure(self) -> str:
        return "specificity" if self.specificity else "sensitivity"

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError(
                "A threshold can aim at target.sensitivity or at target.specificity. Set one."
            )
        if self.classes and not self.level:
            raise ValueError("target.class needs an aim. Add target.sensitivity=0.9, say.")
        return self


class Columns(Section):
    """The columns of a label table.

    None takes the usual name if the table has it, and "" takes no column.
    """

    path: str | None = None
    """A table's column of paths or ids, or a template such as `scans/{patient}/{slice}.png`. The
    default is `path`, `file_name` or `filename`."""
    label: Names = ()
    """Its column of classes, or a list of columns of 0 and 1. The default is `label` or
    `labels`."""
    site: str | None = None
    """Its column of sites. The default is `site`, and an empty value uses none."""
    group: str | None = None
    """Its column of groups. The default is `group` or a title such as `patient_id`. An empty value
    uses no column and no file name."""
    split: str | None = None
    """Its column of splits. The default is `split`, and an empty value uses none."""


class Description(Section):
    """Where a source keeps its labels. At a real site, its owner alone says so."""

    labels: str | None = None
    """Tables that label the images, separated by commas. A relative path is tried in the source
    first."""
    columns: Columns = Columns()
    class_names: Names = ()
    """Names for a table's numbered classes, as a list that counts from 0 or as a file."""
    exclude: Names = ()
    """Patterns of files and folders to leave out, such as `thumbs,*_old.png`."""
    corrections: Names = ()
    """Files of corrected labels from `fedsap review`. The last one wins."""
    several_labels: Literal["stop", "skip"] = "stop"
    """What to do with an image that has several labels where one is wanted."""


class OwnData(Description):
    """What `site.yaml` says of the site's images. These three replace the run's settings."""

    layout: Layout | None = None
    """How the site's folders name its classes, as in `data.layout`."""
    channels: Channels | None = None
    """The channels that it uses, in place of the run's `data.channels`."""
    window: Window | None = None
    """Its window for images of over 8 bits, in place of the run's `data.window`."""


class DataSettings(Description):
    source: str = Field("digits", min_length=1)
    """A folder, a table, a file of arrays, or the name of a data set."""
    task: TaskName = "single-label"
    """Whether an image has one label, or can have several."""
    unit: Literal["image", "group"] = "image"
    """Whether the classifier answers for each image or for each group."""
    partition: Literal["n-way", "dirichlet", "iid", "natural", "auto"] = "n-way"
    """How a simulation deals the images out to its clients."""
    ways: PositiveInt = 3
    """The classes that each client has under `n-way`."""
    shots: PositiveInt = 16
    """The training images that it has of each class."""
    spread: NonNegativeInt = 0
    """How far a client's number of classes can differ from `ways`."""
    alpha: float = Field(0.1, gt=0, le=1e12)
    """The concentration of the `dirichlet` partition. Smaller values make clients less alike."""
    test_share: float | None = Field(None, gt=0, lt=1)
    """Pool the official splits, and hold this share out for testing."""
    labelled: float = Field(1.0, gt=0, le=1)
    """The share of training images that keep their label."""
    classes: Names = ()
    """The class names that may leave real sites. It can include classes that nobody holds yet."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Other names for classes, as in `data.aliases.NEU=neutrophil`."""
    match_case: bool = False
    """Keep `A` and `a` apart in folders and tables."""
    layout: Layout = "auto"
    """`auto`, `class`, `site-class`, or a pattern such as `{site}/{label}/{group}`."""
    window: Window | None = None
    """`LOW,HIGH`, the values that become black and white in images of over 8 bits. The default
    comes from the images."""
    channels: Channels = ()
    """Up to three channels of a file, counting from 1, such as `4,3,2`."""
    crop: bool = False
    """Take each image's central square, instead of squeezing the image into one."""
    share_minimum: PositiveInt = 3
    """A client shares no statistic of a class with fewer training groups than this."""
    image_size: int | None = Field(None, ge=8, le=1024)
    """The side in pixels. The default is a pretrained encoder's own, an array's own, or else 32."""
    mean: float = 0.5
    """The mean that a model from scratch subtracts from pixels in 0–1."""
    std: PositiveFloat = 0.5
    """The deviation that it then divides by. A pretrained model uses its own for both."""
    common_per_class: PositiveInt = 200
    """The images of each class in the test set of the rule `all-classes`."""
    resident_gb: PositiveFloat = 2.0
    """A client whose pixels need more memory than this reads them from the cache in batches."""

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi-label"


class ModelSettings(Section):
    name: Names = ("cnn-bn",)
    """`cnn-bn`, `cnn`, `cnn-wide`, `lenet`, `resnet18`, `timm/NAME`, `hf/OWNER/NAME`, or the import
    path of your own. Clients take turns through a list."""
    weights: str | None = None
    """A `.safetensors` file or a folder with the Hub's files, in place of a download. For a model
    from scratch, it is the folder of a run without labels."""
    frozen: bool | None = None
    """Whether the encoder stays as it is. The default is true for `timm/` and `hf/`."""
    features: int | None = Field(None, ge=2, le=8192)
    """The width of the features. The default is the model's own, or 128 for a list of models."""
    adapter: int = Field(64, ge=0, le=8192)
    """The hidden width of the adapter behind a frozen encoder, or 0 for none."""
    common_start: bool = False
    """Give all personal models the same initial weights."""
    rank: int = Field(0, ge=0, le=256)
    """The rank of the adapters inside the encoder, for `fedsap-tuned` and `local`."""
    tuned_blocks: Blocks | None = None
    """How many of the last blocks have them. The default is `all` on GPUs, and otherwise 4."""
    precision: Literal["float32", "auto", "bf16", "int8"] = "float32"
    """What a frozen encoder computes in. `auto` takes the fastest that suits the processor."""

    @field_validator("name")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names or ("",):
            if not name:
                raise ValueError("model.name is empty. Name a model, such as cnn-bn.")
            built_in = name in ARCHITECTURES or name.startswith(PRETRAINED_PREFIXES)
            if not (built_in or is_import_path(name)):
                choices = [*ARCHITECTURES, "timm/NAME", "hf/NAME"]
                raise ValueError(f"Unknown model.name {name!r}. {suggest(name, choices)}")
        return names

    @model_validator(mode="after")
    def _pretrained_where_needed(self) -> Self:
        if self.frozen and not (self.pretrained or self.weights):
            raise ValueError(
                "model.frozen=true needs a pretrained encoder. Set model.name=timm/NAME or "
                "hf/NAME, or model.frozen=false."
            )
        if self.rank and not (self.pretrained and self.is_frozen and len(self.name) == 1):
            raise ValueError(
                f"model.rank={self.rank} tunes adapters inside one frozen, pretrained encoder. Set "
                "model.name=hf/facebook/dinov2-small and model.frozen=true, or model.rank=0."
            )
        if self.precision == "int8" and (self.rank or not {*self.name} <= {*PATCH_ENCODERS}):
            raise ValueError(
                "model.precision=int8 is for DINOv2 without adapters. Set model.precision=auto."
            )
        if self.weights and len(self.name) > 1:
            raise ValueError("model.weights needs a single model.name. Name the one that it fits.")
        return self

    def name_of(self, client: int) -> str:
        return self.name[client % len(self.name)]

    @property
    def pretrained(self) -> bool:
        return all(name.startswith(PRETRAINED_PREFIXES) for name in self.name)

    @property
    def is_frozen(self) -> bool:
        return self.pretrained if self.frozen is None else self.frozen


class TrainSettings(Section):
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """`adamw` usually wants a rate of 0.001 or less. The moments of both restart each round."""
    lr: PositiveFloat = 0.01
    """The learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """`cosine` gives round t the rate lr · (1 + cos(π(t − 1) / end)) / 2."""
    schedule_end: PositiveInt | None = None
    """That end, by default `rounds`. Later rounds keep its rate."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """SGD's momentum. AdamW's betas are 0.9 and 0.999."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimiser's weight decay."""
    batch_size: PositiveInt = 8
    """The images in a batch."""
    epochs: PositiveInt = 1
    """The passes over a client's images in each round."""
    drop_last: bool = False
    """Skip an incomplete last batch."""
    augment: Augmentation = "none"
    """`shift` moves an image by up to an eighth. Cached features are not augmented."""
    batch_norm: Literal["learn", "keep"] = "learn"
    """`keep` leaves a pretrained encoder's batch-norm statistics as they are."""
    precision: Literal["float32", "bf16"] = "float32"
    """`bf16` applies on a recent GPU, or on a processor with AVX-512 BF16. Others ignore it."""
    graphs: bool | None = None
    """Replay each step as a CUDA graph. It is on, except with a method or model of your own."""

    def in_round(self, server_round: int) -> Self:
        """Return these settings with that round's learning rate.

        Past the schedule's end, its last rate stays.
        """
        if self.schedule == "constant" or not self.schedule_end:
            return self
        progress = (min(server_round, self.schedule_end) - 1) / self.schedule_end
        lr = self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.model_copy(update={"lr": lr, "schedule": "constant"})


class GeneralSettings(Section):
    method: str = DEFAULT
    """A built-in method, or the import path of your own."""
    rounds: PositiveInt | None = None
    """The default is 20. For `fedlda` it is 1, or 5 with part prototypes."""
    seed: NonNegativeInt = 0
    """It decides splits, partitions, cohorts, initial weights and the order of batches."""
    clients: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    """How many clients to simulate, or how many real sites to wait for. The default is the number
    of sites in the data, or else 20."""
    participation: float = Field(1.0, gt=0, le=1)
    """The share of clients that train in a round."""
    eval_every: PositiveInt = 1
    """The rounds between evaluations. The last round is always evaluated."""
    eval_sampled: NonNegativeInt = 0
    """In this many last rounds, also score the sampled clients before they train."""
    alone: bool | None = None
    """Also train each client by itself, which doubles the training time. It is on by default for
    real sites, natural partitions and frozen encoders."""
    engine: Literal["ray", "inline"] = "ray"
    """`inline` runs all clients in this process."""
    device: Device = "auto"
    """`auto` takes CUDA where it works."""
    workers: PositiveInt | None = None
    """Ray's workers, or the runs at a time in a comparison. The default suits the machine."""
    threads: PositiveInt | None = None
    """PyTorch's threads for each client. The default suits the machine."""
    together: PositiveInt | None = None
    """How many simulated clients may train as one network. The default suits the model."""
    checkpoint_seconds: NonNegativeFloat | None = None
    """The least time between a simulation's checkpoints. The default suits the models' size."""
    ray_address: Address | None = None
    """`HOST:PORT` of an existing Ray cluster, in place of a private Ray."""
    report: bool = True
    """Write `report.html` at the end."""
    tensorboard: bool = False
    """Write TensorBoard's files into the run folder after each round."""
    deadline: PositiveFloat | None = None
    """The seconds that a round waits for replies. The default is 3600 with real sites, and no limit
    in a simulation."""
    quorum: int | float | None = None
    """The replies that a round needs, as a share such as `1.0` or as a whole number. The default is
    a majority."""
    wait: PositiveFloat = 300.0
    """The seconds to wait for nodes to connect before round 1."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    target: TargetSettings = TargetSettings()
    privacy: PrivacySettings = PrivacySettings()
    custom: dict[str, Custom | list[Custom]] = Field(default_factory=dict)
    """The options of your own method, as in `custom.NAME=VALUE`."""
