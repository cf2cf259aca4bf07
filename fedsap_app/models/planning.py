"""Working out a client's blueprint from the settings and the shape of its images."""

from collections.abc import Sequence

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.config.keys import PRETRAINED_PREFIXES, DataSettings, ModelSettings
from fedsap_app.config.traits import Traits
from fedsap_app.data.cache import BlobCache
from fedsap_app.models import trained
from fedsap_app.models.backbones import feature_width, load_backbone
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.scratch import SMALLEST_SIDE
from fedsap_app.models.tuning import plan_tuning
from fedsap_app.models.weights import Weights

FILE_SIDE = 32  # For image files under a model from scratch.
ENLARGED_SIDE = 28  # For arrays that are too small for the model.
MIXED_FEATURES = 128


def plan_model(
    model: ModelSettings,
    data: DataSettings,
    traits: Traits,
    name: str,
    weights: Weights | None,
    native_shape: Sequence[int] | None,
    reads_patches: bool = False,
) -> Blueprint:
    features = model.features or (MIXED_FEATURES if len(set(model.name)) > 1 else None)
    if weights is not None:
        trainable = not traits.closed_form
        if name.startswith(PRETRAINED_PREFIXES):
            source = _describe_pretrained(name, weights, data.image_size)
            if model.is_frozen:
                source = source.model_copy(update={"precision": model.precision})
            features = features if trainable else None
            reads_patches = reads_patches and not weights.needs_transformers
            if model.rank:
                tuning = plan_tuning(source, weights, model.rank, reads_patches)
                return source.model_copy(
                    update={"frozen": True, "cosine_head": True, "tuning": tuning}
                )
            if reads_patches:
                side = source.shape[0] // weights.read("config.json")["patch_size"]
                return source.model_copy(update={"frozen": True, "patches": side**2})
        else:
            source = _describe_trained(name, weights, model, data.image_size)
            features = source.features
        return source.model_copy(
            update={
                "cosine_head": traits.cosine_head,
                "frozen": model.is_frozen,
                "features": features,
                "adapter": model.adapter if trainable and model.is_frozen else 0,
            }
        )
    height, width, channels = native_shape or (FILE_SIDE, FILE_SIDE, 3)
    if data.image_size:
        height = width = data.image_size
    if min(height, width) < SMALLEST_SIDE.get(name, 1):
        if data.image_size:
            raise InputError(
                f"model.name={name} needs larger images. Set data.image-size={SMALLEST_SIDE[name]} "
                "or more."
            )
        height = width = ENLARGED_SIDE
    shape = (height, width, channels)
    return Blueprint(
        name=name,
        shape=shape,
        mean=(data.mean,),
        std=(data.std,),
        features=features,
        cosine_head=traits.cosine_head,
    )


def plan_alone(blueprint: Blueprint, model: ModelSettings) -> Blueprint:
    """The model that `local` would have where another method has `blueprint`."""
    if blueprint.tuning or blueprint.patches:
        return blueprint
    trainable = {"adapter": model.adapter, "features": blueprint.features or model.features}
    return blueprint.model_copy(
        update={"cosine_head": False} | (trainable if blueprint.frozen else {})
    )


def _describe_trained(
    name: str, weights: Weights, model: ModelSettings, size: int | None
) -> Blueprint:
    """The encoder keeps the size, width and scaling of pixels that it was trained with."""
    source = trained.describe(weights.tensors, name)
    trained.check_fit(source, size, model.features)
    frozen_dim = source.features if model.is_frozen else None
    return source.model_copy(update={"backbone_dim": frozen_dim, "weights_digest": weights.digest})


def _describe_pretrained(name: str, weights: Weights, size: int | None) -> Blueprint:
    """Cached, so that a run whose features are cached too never loads the encoder."""
    cache = BlobCache("encoders")
    key = repr(("blueprint", name, size, [file_digest(path) for path in weights.files.values()]))
    if found := dict(cache.find([key])):
        return Blueprint.model_validate_json(found[key])
    backbone = load_backbone(name, weights, size)
    shape = (backbone.size, backbone.size, 3)
    blueprint = Blueprint(
        name=name,
        shape=shape,
        mean=backbone.mean,
        std=backbone.std,
        means_tokens=backbone.means_tokens,
        backbone_dim=feature_width(name, backbone),
        weights_digest=weights.digest,
    )
    cache.store({key: blueprint.model_dump_json().encode()})
    return blueprint
