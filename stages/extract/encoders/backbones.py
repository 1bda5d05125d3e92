"""Encoders as their makers built them: float32 modules from normalised images to pooled features."""

from typing import Any

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec, Preprocessing
from wsi_pipeline.stages.extract.encoders.own_encoder import build_own
from wsi_pipeline.stages.extract.encoders.weights import Weights, misfit, read_state


class Backbone(nn.Module):
    """A library's network, with the pooling that turns its output into one vector a tile."""

    def __init__(self, spec: EncoderSpec, network: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.spec = spec
        self.network = network
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> Tensor:
        network = self.network
        if self.spec.pooling == "own":
            return network(images.contiguous() if self.spec.library == "own" else images)
        if self.spec.pooling == "stage3":
            return network.forward_features(images).float().mean((2, 3))
        if self.spec.pooling == "projection":
            return network.visual_projection(network.vision_model(pixel_values=images).pooler_output)
        if self.spec.library == "timm":
            tokens = network.forward_features(images)
            first_patch = network.num_prefix_tokens
        else:
            tokens = network(pixel_values=images).last_hidden_state
            first_patch = 1
        if self.spec.pooling == "class":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1)


def load_backbone(weights: Weights) -> Backbone:
    """Build the encoder and fill it. A file that leaves any weight unset is refused."""
    spec = weights.spec
    if weights.code:
        built = build_own(weights.code, read_state(weights.path, spec) if weights.given else None)
        if built.sha256 != weights.sha256:
            raise UsageError(
                f"{spec.name}() gives other weights each time, or they just changed. Load them from a file."
            )
        return Backbone(spec, built.module, built.preprocessing).eval()
    state = read_state(weights.path, spec)
    try:
        network, wrong = _from_timm(spec, state) if spec.library == "timm" else _from_transformers(weights, state)
    except RuntimeError as error:
        raise misfit(weights.path, spec, " ".join(str(error).split())[:300]) from error
    if wrong:
        raise misfit(weights.path, spec, f"these tensors are missing or unexpected: {listing(sorted(wrong), 3)}")
    return Backbone(spec, network, spec.preprocessing or _timm_preprocessing(network)).float().eval()


def random_backbone(spec: EncoderSpec) -> Backbone:
    """Return a listed timm encoder with seeded random weights, for checking and timing a device. Never for features."""
    with torch.device("meta"):
        network = build_timm(spec)
    generator = torch.Generator().manual_seed(0)
    for name, value in network.to_empty(device="cpu").state_dict().items():
        if value.ndim > 1:
            value.uniform_(-1, 1, generator=generator).mul_((3 / value[0].numel()) ** 0.5)
        elif name.endswith(("weight", "running_var")):  # Norms pass their input on.
            value.fill_(1)
        elif name.endswith("gamma"):  # Residual branches count for something.
            value.fill_(0.2)
        else:
            value.fill_(0)
    return Backbone(spec, network, spec.preprocessing or _timm_preprocessing(network)).eval()


def build_timm(spec: EncoderSpec) -> Any:
    """Return the architecture, with no head and no trained weights."""
    import timm

    try:
        swiglu: dict[str, Any] = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU} if spec.swiglu else {}
        network = timm.create_model(spec.architecture, pretrained=False, num_classes=0, **spec.arguments, **swiglu)
    except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
        raise UsageError(
            f"timm {timm.__version__} cannot build the architecture of {spec.name} ({error}). "
            "Get a newer one: pip install --upgrade timm"
        ) from error
    if spec.pooling == "stage3":
        network.layer4 = nn.Identity()
    return network


def _from_timm(spec: EncoderSpec, state: dict[str, Tensor]) -> tuple[Any, list[str]]:
    """Return the filled network, and the names of the tensors that are missing or unexpected."""
    # Random initialisation of a large model takes longer than loading it. Unlisted models may hold
    # buffers that no file fills, so they are built for real.
    with torch.device("cpu" if spec.pooling == "own" else "meta"):
        network = build_timm(spec)
    heads = network.pretrained_cfg.get("classifier") or ()
    unused = (heads,) if isinstance(heads, str) else tuple(heads)
    if spec.pooling == "stage3":
        unused += ("layer4",)
    missing, unexpected = network.load_state_dict(state, strict=False, assign=True)
    return network, missing + [name for name in unexpected if not name.startswith(unused)]


def _from_transformers(weights: Weights, state: dict[str, Tensor]) -> tuple[Any, list[str]]:
    """As `_from_timm`, for a model of the transformers library."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, weights.spec.architecture)
    config = kind.config_class.from_json_file(weights.path.with_name("config.json"))
    network, report = kind.from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, **weights.spec.arguments
    )
    return network, list(report["missing_keys"])


def _timm_preprocessing(network: Any) -> Preprocessing:
    config = network.pretrained_cfg
    side = config["input_size"][-1]
    return Preprocessing(
        resize=int(side / config["crop_pct"]),
        interpolation=config["interpolation"],
        normalisation=(tuple(config["mean"]), tuple(config["std"])),
        crop=side,
    )
