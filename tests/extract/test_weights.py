import http.server
import sys
import threading

import pytest
import timm
from huggingface_hub import constants

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.extract.encoders.weights import WeightsNotHere, locate_weights

ELSEWHERE = "vit_base_patch16_clip_quickgelu_224.openai"
ITS_REPO = "timm/vit_base_patch16_clip_224.openai"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, and a way to put a file in it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))

    def fill(repo, file):
        folder = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        for path, text in ((folder / "refs/main", "abc"), (folder / "snapshots/abc" / file, repo)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return path

    return fill


def cached(name):
    return locate_weights(find_encoder(name), download=False)


def test_another_spelling_of_the_repository_serves_until_ours_is_there(cache):
    cache("MahmoodLab/UNI2-h", "pytorch_model.bin")
    with pytest.raises(WeightsNotHere):
        cached("uni")
    assert cache("MahmoodLab/uni", "pytorch_model.bin").samefile(cached("uni").path)
    cache("MAHMOODLAB/UNI", "model.safetensors")
    assert cache("MahmoodLab/UNI", "model.safetensors").samefile(cached("uni").path)


def test_a_timm_model_comes_from_its_real_repository_and_timm_is_asked_once(cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", cache)
    weights = locate_weights(find_encoder(f"timm:{ELSEWHERE}"))
    assert (weights.spec.name, weights.spec.repo, weights.path.read_text()) == (f"timm:{ELSEWHERE}", ITS_REPO, ITS_REPO)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert cached(f"timm:{ELSEWHERE}") == weights
    assert cache("timm/resnet18.a1_in1k", "model.safetensors") == cached("timm:resnet18.a1_in1k").path


@pytest.mark.parametrize("file", ["open_clip_pytorch_model.bin", "open_clip_model.safetensors"])
def test_a_timm_model_may_name_its_file(cache, monkeypatch, file):
    config = timm.models.PretrainedCfg(hf_hub_id="lab/clip", hf_hub_filename="open_clip_pytorch_model.bin", tag="a")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    cache("lab/clip", "model.safetensors")
    assert cache("lab/clip", file) == cached("timm:clip.a").path


@pytest.mark.parametrize(
    ("model", "message"),
    [("gcvit_tiny.in1k", "not on Hugging Face. Download https"), ("resnet18.typo", "no pretrained model")],
)
def test_a_timm_model_with_no_repository_says_what_to_do(model, message):
    with pytest.raises(UsageError, match=message):
        cached(f"timm:{model}")


def test_a_download_that_breaks_off_says_so_and_leaves_nothing_to_be_taken_for_weights(monkeypatch):
    class BreaksOff(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": "1000", "ETag": '"abc"', "X-Repo-Commit": "a" * 40}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"the first bytes")

    with http.server.HTTPServer(("127.0.0.1", 0), BreaksOff) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(UsageError, match=r"broke off.*Run the command again"):
            locate_weights(find_encoder("resnet50"))
        server.shutdown()
    with pytest.raises(WeightsNotHere):
        cached("resnet50")
