import os

import numpy as np
import pytest
import zarr

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.extract.store import DamagedStore, StoreWriter, read_store
from wsi_pipeline.stores import load_features, sound_attributes

FEATURES = np.random.default_rng(0).standard_normal((300, 8)).astype(np.float16) * (np.arange(300)[:, None] >= 128)
COORDS = np.arange(600).reshape(300, 2)


@pytest.fixture
def store(tmp_path):
    writer = StoreWriter.create(tmp_path / "a.zarr", 310, 8)
    writer.write(0, FEATURES[:100])
    writer.write(100, FEATURES[100:])
    writer.finish(300, COORDS, {"identity": {}, "footprint": 512})
    return tmp_path / "a.zarr"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[9] ^= 1
    path.write_bytes(content)


def test_plain_zarr_reads_it_and_a_chunk_of_true_zeros_is_kept(store):
    group = zarr.open_group(store, mode="r")
    assert (group.metadata.zarr_format, group["features"].dtype, group["features"].chunks) == (3, np.float16, (128, 8))
    assert np.array_equal(group["features"][:], FEATURES)
    assert np.array_equal(read_store(store).coords, COORDS)
    assert sound_attributes(store)["tiles"] == 300


@pytest.mark.parametrize("file", ["features/c.1.0", "coords/c.0.0", "features/zarr.json"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10), flip_a_bit])
def test_damage_is_noticed_and_never_read_as_values(store, file, harm):
    os.utime(store / "zarr.json", ns=(0, (store / "zarr.json").stat().st_mtime_ns - 10**8))
    harm(store / file)
    assert sound_attributes(store) is None
    with pytest.raises(DamagedStore):
        read_store(store)


def test_rot_that_keeps_size_and_date_is_caught_on_reading_and_then_by_the_check(store):
    flip_a_bit(store / "features/c.1.0")
    os.utime(store / "features/c.1.0", (1, 1))
    with pytest.raises(DamagedStore, match="rebuild"):
        load_features(store)
    assert sound_attributes(store) is None


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_features_that_are_not_finite_are_never_stored(tmp_path, value):
    with pytest.raises(SlideError, match="not finite"):
        StoreWriter.create(tmp_path / "a.zarr", 1, 2).write(0, np.array([[0, value]], np.float32))
