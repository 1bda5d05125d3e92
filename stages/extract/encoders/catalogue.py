"""The tile encoders, as data. A new one is a row here."""

from dataclasses import dataclass, field
from typing import Any, Literal

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import registered

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of red, green and blue, on a scale of 0 to 1."""
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
BIOPTIMUS = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
LUNIT = ((0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464))
CLIP = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
NO_DERIVATIVES = "CC-BY-NC-ND-4.0"


@dataclass(frozen=True)
class Preprocessing:
    """Resize with antialiasing, crop the centre, scale to 0–1, normalise."""

    resize: int = 224
    interpolation: str = "bilinear"
    normalisation: Normalisation = IMAGENET
    crop: int = 224


@dataclass(frozen=True)
class EncoderSpec:
    """How to build one encoder, and where its weights are.

    Attributes:
        repo: Its repository on Hugging Face.
        architecture: A timm name or, for the transformers library, a model class.
        width: The length of a tile's features, where that is known before loading.
        gated: Whether Hugging Face asks for access to be granted first.
        pooling: How the network's output becomes one vector. "own" takes whatever the network returns.
        preprocessing: None where the loaded model states it.
        arguments: Keywords for the library's constructor.
        half: The precision that we run it in on a GPU, unless --precision says otherwise.
    """

    name: str
    repo: str
    architecture: str
    width: int | None
    licence: str
    gated: bool = False
    pooling: Literal["stage3", "class", "class+mean", "projection", "own"] = "class"
    preprocessing: Preprocessing | None = Preprocessing()
    library: Literal["timm", "transformers", "own"] = "timm"
    arguments: dict[str, Any] = field(default_factory=dict)
    swiglu: bool = False
    half: Literal["float16", "bfloat16"] = "float16"


BICUBIC = Preprocessing(224, "bicubic")
BICUBIC_256 = Preprocessing(256, "bicubic")
UNI = {"init_values": 1e-5, "dynamic_img_size": True}
UNI2 = UNI | {"img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536}
UNI2 |= {"mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8}
VIRCHOW = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
KAIKO = {  # architecture, width, and the side that its position embedding was trained at
    "vits16": ("vit_small_patch16_224", 384, 224),
    "vits8": ("vit_small_patch8_224", 384, 224),
    "vitb16": ("vit_base_patch16_224", 768, 224),
    "vitb8": ("vit_base_patch8_224", 768, 224),
    "vitl14": ("vit_large_patch14_reg4_dinov2", 1024, 518),
}

# fmt: off
_ROWS = [
    EncoderSpec("resnet50", "timm/resnet50.a1_in1k", "resnet50", 1024, "Apache-2.0", pooling="stage3"),
    EncoderSpec("resnet50-clam", "timm/resnet50.tv_in1k", "resnet50", 1024, "BSD-3-Clause", pooling="stage3"),
    EncoderSpec("uni", "MahmoodLab/UNI", "vit_large_patch16_224", 1024, NO_DERIVATIVES, gated=True, arguments=UNI),
    EncoderSpec("uni2-h", "MahmoodLab/UNI2-h", "vit_giant_patch14_224", 1536, NO_DERIVATIVES, gated=True,
                arguments=UNI2, swiglu=True, half="bfloat16"),
    EncoderSpec("virchow", "paige-ai/Virchow", "vit_huge_patch14_224", 2560, "Apache-2.0", gated=True,
                pooling="class+mean", preprocessing=BICUBIC, arguments=VIRCHOW, swiglu=True),
    EncoderSpec("virchow2", "paige-ai/Virchow2", "vit_huge_patch14_224", 2560, NO_DERIVATIVES, gated=True,
                pooling="class+mean", preprocessing=BICUBIC, arguments=VIRCHOW | {"reg_tokens": 4}, swiglu=True),
    EncoderSpec("gigapath", "prov-gigapath/prov-gigapath", "vit_giant_patch14_dinov2", 1536,
                "Apache-2.0, not for clinical use", gated=True, preprocessing=BICUBIC_256,
                arguments={"img_size": 224, "patch_size": 16}),
    *(EncoderSpec(f"h-optimus-{version}", f"bioptimus/H-optimus-{version}", "vit_giant_patch14_reg4_dinov2", 1536,
                  licence, gated=True, preprocessing=Preprocessing(normalisation=BIOPTIMUS),
                  arguments={"img_size": 224, "init_values": 1e-5, "global_pool": "token"})
      for version, licence in enumerate(("Apache-2.0", NO_DERIVATIVES))),
    EncoderSpec("phikon", "owkin/phikon", "ViTModel", 768, "Owkin non-commercial", library="transformers",
                arguments={"add_pooling_layer": False}),
    EncoderSpec("phikon-v2", "owkin/phikon-v2", "Dinov2Model", 1024, "Owkin non-commercial", preprocessing=BICUBIC,
                library="transformers"),
    *(EncoderSpec(f"kaiko-{size}", f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms", architecture, width,
                  "Kaiko non-commercial", preprocessing=Preprocessing(normalisation=HALF),
                  arguments={"img_size": side, "dynamic_img_size": True})
      for size, (architecture, width, side) in KAIKO.items()),
    EncoderSpec("midnight", "kaiko-ai/midnight", "Dinov2Model", 3072, "MIT", pooling="class+mean",
                preprocessing=Preprocessing(normalisation=HALF), library="transformers"),
    *(EncoderSpec(f"lunit-vits{patch}", f"1aurent/vit_small_patch{patch}_224.lunit_dino", f"vit_small_patch{patch}_224",
                  384, "Lunit non-commercial", preprocessing=Preprocessing(normalisation=LUNIT))
      for patch in (8, 16)),
    EncoderSpec("plip", "vinid/plip", "CLIPModel", 512, "not stated", pooling="projection",
                preprocessing=Preprocessing(224, "bicubic", CLIP), library="transformers"),
    *(EncoderSpec(f"dinov2-{size}", f"facebook/dinov2-{size}", "Dinov2Model", width, "Apache-2.0",
                  preprocessing=BICUBIC_256, library="transformers")
      for size, width in (("small", 384), ("base", 768), ("large", 1024))),
]
# fmt: on
ENCODERS = {spec.name: spec for spec in _ROWS}


def find_encoder(name: str) -> EncoderSpec:
    """Return the encoder that --extractor names: a row of the table, `timm:NAME`, or a user's own."""
    if name.lower() in ENCODERS:
        return ENCODERS[name.lower()]
    if name.startswith("timm:"):
        return _timm_encoder(name.removeprefix("timm:"))
    if ":" in name or name in registered("extractor"):
        return EncoderSpec(
            name=name.replace(".py:", ":"),
            repo="",
            architecture="",
            width=None,
            licence="",
            pooling="own",
            preprocessing=None,
            library="own",
        )
    known = ", ".join([*ENCODERS, *registered("extractor")])
    raise UsageError(f"Unknown extractor {name!r}. Choose from {known}, or give timm:NAME or MODULE:FUNCTION.")


def pretrained_config(model: str) -> Any:
    """Return timm's description of a pretrained model."""
    import timm

    try:
        config = timm.get_pretrained_cfg(model)
    except RuntimeError:  # A known architecture with an unknown tag.
        config = None
    if config is None or not config.tag:
        raise UsageError(f"timm has no pretrained model {model!r}. `timm.list_pretrained()` gives the names.")
    return config


def _timm_encoder(model: str) -> EncoderSpec:
    if model.startswith("hf-hub:"):
        repo = model.removeprefix("hf-hub:")
    else:
        if "." not in model:
            model = f"{model}.{pretrained_config(model).tag}"
        repo = f"timm/{model}"  # The usual place. Importing timm takes seconds, so it is asked only if this fails.
    return EncoderSpec(
        name=f"timm:{model}",
        repo=repo,
        architecture=model,
        width=None,
        licence="see its model card",
        pooling="own",
        preprocessing=None,
    )
