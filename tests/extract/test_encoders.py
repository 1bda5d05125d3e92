import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from fixtures import tissue_pixels
from measuring import cosines
from PIL import Image
from torchvision import transforms

from wsi_pipeline.stages.common.errors import SlideError, UsageError
from wsi_pipeline.stages.extract import encoder as encoder_module
from wsi_pipeline.stages.extract.cpu.fused_resnet import FusedResNet, halve_by_maximum
from wsi_pipeline.stages.extract.cpu.winograd import WinogradConv
from wsi_pipeline.stages.extract.encoder import Encoder, native_precision, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import Backbone, build_timm, load_backbone, random_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS, Preprocessing, find_encoder
from wsi_pipeline.stages.extract.encoders.weights import locate_weights

TILES = [tissue_pixels(512, 512, seed, seed / 2) for seed in range(3)]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def resnet50():
    return locate_weights(find_encoder("resnet50"))


def load(weights, *options):
    return Encoder(partial(load_backbone, weights), *options)


def encode(encoder, tiles=TILES):
    return encoder(resize_tiles(torch.from_numpy(np.stack(tiles)), encoder.preprocessing))


def the_makers_way(model, transform, tiles=TILES):
    with torch.no_grad():
        return model.eval()(torch.stack([transform(Image.fromarray(tile)) for tile in tiles]))


def imagenet(resize=224, interpolation=transforms.InterpolationMode.BILINEAR):
    steps = [transforms.Resize(resize, interpolation), transforms.CenterCrop(224), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


@pytest.mark.parametrize(
    ("device", "precision", "least"),
    [("cpu", "float32", 0.99999), ("cpu", "bfloat16", 0.999), pytest.param("cuda", "float16", 0.999, marks=needs_cuda)],
)
def test_the_tuned_resnet_gives_timms_third_stage(resnet50, device, precision, least):
    plain = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(3,))
    encoder = load(resnet50, device, precision)
    assert (encoder.width, encoder.precision) == (1024, precision)
    assert cosines(encode(encoder), the_makers_way(plain, imagenet())[0].mean((2, 3))).min() > least


def test_resnet50_clam_gives_the_features_of_clams_weights_and_not_ours(resnet50):
    plain = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,))
    expected = the_makers_way(plain, imagenet(), TILES[:1])[0].mean((2, 3))
    encoder = load(locate_weights(find_encoder("resnet50-clam")), "cpu", "auto")
    assert not encoder.fell_back and cosines(encode(encoder, TILES[:1]), expected).min() > 0.999
    ours = the_makers_way(load_backbone(resnet50), imagenet(), TILES[:1])
    assert cosines(ours.numpy(), expected).max() < 0.9


@pytest.mark.parametrize("size", [(14, 14), (28, 28), (5, 9)])
def test_winograd_equals_the_convolution(size):
    torch.manual_seed(0)
    conv, images = torch.nn.Conv2d(6, 10, 3, padding=1).requires_grad_(False), torch.randn(2, 6, *size)
    torch.testing.assert_close(WinogradConv(conv)(images), conv(images).relu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [lambda features: features.flip(1), lambda features: features * torch.nan])
def test_a_tuned_form_that_is_wrong_gives_way_to_float32(resnet50, monkeypatch, caplog, fault):
    right, forward = encode(load(resnet50, "cpu", "float32")), FusedResNet.forward
    monkeypatch.setattr(FusedResNet, "forward", lambda self, images: fault(forward(self, images)))
    assert cosines(encode(load(resnet50, "cpu", "float32")), right).min() > 0.99999
    assert "runs in plain float32" in caplog.text


def test_a_timm_model_gets_its_own_preprocessing_and_pooling():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    expected = the_makers_way(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    spec = find_encoder("timm:resnet18")
    assert spec.name == "timm:resnet18.a1_in1k"
    assert cosines(encode(load(locate_weights(spec), "cpu", "float32")), expected).min() > 0.9999


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.9999), ("bfloat16", 0.998)])
def test_dinov2_on_real_weights(precision, least):
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    expected = the_makers_way(model, imagenet(256, transforms.InterpolationMode.BICUBIC), TILES[:1])
    encoder = load(locate_weights(find_encoder("dinov2-small")), "cpu", precision)
    assert encoder.precision == precision
    assert cosines(encode(encoder, TILES[:1]), expected.last_hidden_state[:, 0]).min() > least


@pytest.mark.parametrize("spec", [spec for spec in ENCODERS.values() if spec.library == "timm"], ids=lambda s: s.name)
def test_each_listed_architecture_gives_its_listed_width(spec):
    with torch.device("meta"):
        backbone = Backbone(spec, build_timm(spec), spec.preprocessing).eval()
        assert backbone(torch.empty(2, 3, 224, 224)).shape == (2, spec.width)
    assert not list(backbone.buffers()) or spec.pooling == "stage3", "a buffer would stay on the meta device"


def test_register_tokens_stay_out_of_the_mean():
    spec = ENCODERS["virchow2"]
    small = replace(spec, arguments=spec.arguments | {"depth": 1, "embed_dim": 32, "num_heads": 2, "mlp_ratio": 4})
    network, images = build_timm(small).eval(), torch.randn(1, 3, 224, 224)
    tokens = network(images)
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    torch.testing.assert_close(Backbone(small, network, spec.preprocessing)(images), expected)


@pytest.mark.parametrize("name", ["phikon", "midnight", "plip"])
def test_transformers_encoders_load_from_a_local_folder(tmp_path, name):
    import transformers

    spec, images = ENCODERS[name], torch.randn(1, 3, 224, 224)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    kind = getattr(transformers, spec.architecture)
    config = kind.config_class(**({"text_config": sizes, "vision_config": sizes} if name == "plip" else sizes))
    model = kind(config).eval()
    model.save_pretrained(tmp_path)
    if name == "plip":
        expected = model.get_image_features(pixel_values=images).pooler_output
    else:
        tokens = model(images).last_hidden_state
        expected = tokens[:, 0] if name == "phikon" else torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(load_backbone(locate_weights(spec, tmp_path))(images), expected)

    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    safetensors.torch.save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="does not load as"):
        load_backbone(locate_weights(spec, tmp_path))


def test_a_timm_that_cannot_build_the_network_is_blamed_and_not_the_weights(resnet50, monkeypatch):
    def too_old(*arguments, **keywords):
        raise RuntimeError("Tensor.item() cannot be called on meta tensors")

    monkeypatch.setattr(timm, "create_model", too_old)
    with pytest.raises(UsageError, match=r"^timm \S+ cannot build.*pip install --upgrade timm$"):
        load_backbone(resnet50)


def test_weights_of_another_model_or_none_at_all_are_refused(resnet50, tmp_path):
    (tmp_path / "page.bin").write_text("<html>Access denied</html>")
    for path in (resnet50.path, tmp_path / "page.bin"):
        with pytest.raises(UsageError, match="does not load as uni"):
            load_backbone(locate_weights(find_encoder("uni"), path))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_running_out_of_memory_halves_the_batch_until_there_is_room_again(tiny_weights, monkeypatch, error):
    monkeypatch.setattr(encoder_module, "BATCHES_TO_RECOVER", 2)
    encoder, tiles, sizes = load(tiny_weights, "cpu", "float32"), (TILES * 3)[:8], []
    expected, network, most = encode(encoder, tiles), encoder._network, 2

    def cramped(images):
        if len(images) > most:
            raise error
        sizes.append(len(images))
        return network(images)

    encoder._network = cramped
    np.testing.assert_allclose(encode(encoder, tiles), expected, atol=1e-5)
    most = 8
    for _ in range(4):
        encode(encoder, tiles)
    assert sizes == [2] * 8 + [4] * 4 + [8]
    most = 0
    with pytest.raises(SlideError, match="no memory"):
        encode(encoder)


def test_float32_is_not_tf32(tiny_weights, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    load(tiny_weights, "cpu", "float32")
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("preprocessing", [Preprocessing(), Preprocessing(256, "bicubic")])
def test_resizing_on_the_device_gives_the_same_features(resnet50, device, preprocessing):
    encoder = load(replace(resnet50, spec=replace(resnet50.spec, preprocessing=preprocessing)), device, "float32")
    assert cosines(encoder(torch.from_numpy(np.stack(TILES)), resized=False), encode(encoder)).min() > 0.9999


@pytest.mark.parametrize(
    ("device", "precision", "compiled"),
    [
        ("cpu", "float32", False),
        ("cpu", "bfloat16", False),
        *(pytest.param("cuda", "auto", compiled, marks=needs_cuda) for compiled in (False, True)),
    ],
)
@pytest.mark.parametrize("name", ["uni", "uni2-h", "virchow2"])
def test_a_tuned_vit_gives_the_plain_ones_features(name, device, precision, compiled):
    spec = ENCODERS[name]
    arguments = spec.arguments | {"depth": 2, "embed_dim": 64, "num_heads": 2, "mlp_ratio": 4}
    build = partial(random_backbone, replace(spec, arguments=arguments, width=None))
    encoder = Encoder(build, device, precision, compiled)
    expected = the_makers_way(build(), imagenet(224, transforms.InterpolationMode(spec.preprocessing.interpolation)))
    assert not encoder.fell_back
    assert cosines(encode(encoder), expected).min() > (0.99999 if precision == "float32" else 0.9995)


def test_each_encoder_gets_its_own_half_precision_where_the_gpu_has_it(monkeypatch):
    for native, expected in ((True, ["float16", "bfloat16"]), (False, ["float16", "float16"])):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, native=native: native)
        assert [native_precision(torch.device("cuda"), ENCODERS[name]) for name in ("uni", "uni2-h")] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_our_max_pooling_is_torchs(dtype):
    maps = (40 * torch.randn(2, 5, 12, 8, generator=torch.Generator().manual_seed(0))).relu().to(dtype)
    assert halve_by_maximum(maps).float().equal(torch.nn.functional.max_pool2d(maps.float(), 3, 2, 1))
