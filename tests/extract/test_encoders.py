import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from fixtures import tissue_pixels, write_svs
from PIL import Image
from support import cosines
from torchvision import transforms

from wsi_pipeline.stages.errors import SlideError, UsageError
from wsi_pipeline.stages.extract import encoder as encoder_module
from wsi_pipeline.stages.extract.backbones import Backbone, build_timm, load_backbone
from wsi_pipeline.stages.extract.catalogue import ENCODERS, find_encoder
from wsi_pipeline.stages.extract.encoder import Encoder, resize_tile
from wsi_pipeline.stages.extract.streaming import TileStream
from wsi_pipeline.stages.extract.weights import locate_weights
from wsi_pipeline.stages.extract.winograd import WinogradConv
from wsi_pipeline.stages.slides.direct import open_plane
from wsi_pipeline.stages.slides.opening import open_slide

TILES = [tissue_pixels(512, 512, seed, seed / 2) for seed in range(3)]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def resnet50():
    return locate_weights(find_encoder("resnet50"))


@pytest.fixture(scope="module")
def tiny_weights(tiny, tmp_path_factory):
    from pathlib import Path

    return locate_weights(find_encoder(tiny[1]), Path(tiny[3]))


def encode(encoder, tiles=TILES):
    return encoder(torch.stack([resize_tile(tile, encoder.preprocessing) for tile in tiles]))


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
    encoder = Encoder(resnet50, device, precision)
    assert (encoder.width, encoder.precision) == (1024, precision)
    assert cosines(encode(encoder), the_makers_way(plain, imagenet())[0].mean((2, 3))).min() > least


@pytest.mark.parametrize("size", [(14, 14), (28, 28), (5, 9)])
def test_winograd_equals_the_convolution(size):
    torch.manual_seed(0)
    conv, images = torch.nn.Conv2d(6, 10, 3, padding=1).requires_grad_(False), torch.randn(2, 6, *size)
    torch.testing.assert_close(WinogradConv(conv)(images), conv(images).relu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [lambda features: features.flip(1), lambda features: features * torch.nan])
def test_a_tuned_form_that_is_wrong_gives_way_to_float32(resnet50, monkeypatch, caplog, fault):
    right, forward = encode(Encoder(resnet50, "cpu", "float32")), encoder_module.FusedResNet.forward
    monkeypatch.setattr(encoder_module.FusedResNet, "forward", lambda self, images: fault(forward(self, images)))
    assert cosines(encode(Encoder(resnet50, "cpu", "float32")), right).min() > 0.99999
    assert "runs in plain float32" in caplog.text


def test_a_timm_model_gets_its_own_preprocessing_and_pooling():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    expected = the_makers_way(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    spec = find_encoder("timm:resnet18")
    assert spec.name == "timm:resnet18.a1_in1k"
    assert cosines(encode(Encoder(locate_weights(spec), "cpu", "float32")), expected).min() > 0.9999


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.9999), ("bfloat16", 0.998)])
def test_dinov2_on_real_weights(precision, least):
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    expected = the_makers_way(model, imagenet(256, transforms.InterpolationMode.BICUBIC), TILES[:1])
    encoder = Encoder(locate_weights(find_encoder("dinov2-small")), "cpu", precision)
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


def test_weights_of_another_model_or_none_at_all_are_refused(resnet50, tmp_path):
    (tmp_path / "page.bin").write_text("<html>Access denied</html>")
    for path in (resnet50.path, tmp_path / "page.bin"):
        with pytest.raises(UsageError, match="does not load as uni"):
            load_backbone(locate_weights(find_encoder("uni"), path))


def test_running_out_of_memory_halves_the_batch(tiny_weights):
    encoder = Encoder(tiny_weights, "cpu", "float32")
    expected, network, most = encode(encoder, TILES * 3), encoder._network, 2

    def cramped(images):
        if len(images) > most:
            raise torch.OutOfMemoryError
        return network(images)

    encoder._network = cramped
    np.testing.assert_allclose(encode(encoder, TILES * 3), expected, atol=1e-5)
    most = 0
    with pytest.raises(SlideError, match="no memory"):
        encode(encoder)


@pytest.mark.parametrize(
    ("device", "feed"), [("cpu", False), ("cpu", True), pytest.param("cuda", None, marks=needs_cuda)]
)
def test_rows_match_coordinates_however_many_threads_read(tmp_path, tiny_weights, device, feed):
    encoder, coords = Encoder(tiny_weights, device, "float32"), np.argwhere(np.ones((6, 5)))[:, ::-1] * 160
    with open_slide(write_svs(tmp_path / "a.svs", tissue_pixels(800, 960))) as slide, open_plane(slide, 0, 1) as plane:
        expected = encode(encoder, [plane.read(x, y, 160, 160) for x, y in coords.tolist()])
        batches = list(TileStream(plane, coords, 160, [encoder, encoder], [0, 8]).batches(5, 4, feed))
    for index, start in enumerate([0, 8]):
        found = np.concatenate([batch.features[index] for batch in batches if index in batch.features])
        np.testing.assert_allclose(found, expected[start:], atol=1e-3)
