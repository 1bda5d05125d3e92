import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rot

from wsi_pipeline.features.bags import load_features
from wsi_pipeline.features.places import store_at
from wsi_pipeline.features.records import ImportedStore, Store
from wsi_pipeline.runner.stored import Damaged, seal
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.growing import GrowingStore
from wsi_pipeline.stages.extract.store import SlideFeatures, StoreWriter

FEATURES = np.random.default_rng(0).standard_normal((300, 8)).astype(np.float16) * (np.arange(300)[:, None] >= 128)
COORDS = np.arange(600).reshape(300, 2)
FACTS = {
    "identity": {"imported_from": "pt", "encoder": "any", "tile_size": None, "mpp": None, "width": 8},
    "foreign": {"encoder": None, "source": "pt", "extra": {}},
    **{"source": "a", "fingerprint": "a", "footprint": 512, "slide_mpp": None},
}


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def store(tmp_path, request):
    writer = StoreWriter.create(path := tmp_path / "a.zarr", 310, 8)
    writer.write(0, FEATURES[:100])
    writer.write(100, FEATURES[100:])
    attributes = FACTS | asdict(writer.finish(300, COORDS))
    if request.param == 1:
        zarr.open_group(path).attrs.put(attributes | {"format": 1})
    else:
        seal(path, "zarr.json", ImportedStore(**attributes))
    return store_at(path).open(Store)


def test_plain_zarr_reads_it_and_a_chunk_of_true_zeros_is_kept(store):
    group, ours = zarr.open_group(store.place.root, mode="r"), load_features(store)
    assert (group.metadata.zarr_format, group["features"].dtype, group["features"].chunks) == (3, np.float16, (128, 8))
    assert np.array_equal(group["features"][:], FEATURES) and np.array_equal(group["coords"][:], COORDS)
    assert np.array_equal(ours.features, FEATURES) and np.array_equal(ours.coords, COORDS)
    assert store.is_sound(thorough=True)


def test_a_users_own_attribute_is_no_damage(store):
    zarr.open_group(store.place.root).attrs["diagnosis"] = "tumour"
    assert store.place.open(Store).is_sound()


@pytest.mark.parametrize("file", ["features/c.1.0", "coords/c.0.0", "features/zarr.json"])
@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 10), lambda path: rot(path, 0) or path.touch()]
)
def test_damage_is_noticed_and_never_read_as_values(store, file, harm):
    record = store.place.file("zarr.json")
    os.utime(record, ns=(0, record.stat().st_mtime_ns - 10**8))
    harm(store.place.file(file))
    assert not store.is_sound()
    with pytest.raises(Damaged):
        store.read(file)


def test_rot_that_keeps_size_and_date_is_caught_on_reading_and_then_by_the_check(store):
    rot(store.place.file("features/c.1.0"))
    with pytest.raises(Damaged, match="rebuild"):
        load_features(store)
    assert not store.is_sound()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_features_that_are_not_finite_are_never_stored(tmp_path, value):
    with pytest.raises(SlideError, match="not finite"):
        StoreWriter.create(tmp_path / "a.zarr", 1, 2).write(0, np.array([[0, value]], np.float32))


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(0, 2**32), st.floats(0, 1), st.integers(1, 150), st.integers(0, 300))
def test_any_mix_of_borrowed_encoded_damaged_and_resumed_tiles_lands_in_its_rows(seed, share, batch, stop):
    rng = np.random.default_rng(seed)
    values, sound = rng.normal(size=(300, 8)).astype(np.float16), rng.random(300) > 0.05
    lent = rng.permutation(np.flatnonzero(rng.random(300) < share))
    earlier = SlideFeatures(values[lent[sound[lent]]], COORDS[lent[sound[lent]]])

    def attempt(store, until):
        store.borrow(earlier, COORDS[lent[~sound[lent]]].tolist())
        needed = np.flatnonzero(store.lacking[:until])
        assert not set(needed) & set(lent)
        for tiles in np.split(needed, range(batch, len(needed), batch)):
            store.add(tiles.tolist(), values[tiles], tiles[~sound[tiles]].tolist())
            store.flush()

    with tempfile.TemporaryDirectory() as folder:
        killed, store = (GrowingStore(Path(folder), COORDS, 1) for _ in range(2))
        attempt(killed, stop)
        assert not killed.done or store.resume(killed.done, sorted(killed.damaged))
        attempt(store, 300)
        found = store.finish().decode(lambda name: Path(folder, name).read_bytes(), None)
    assert np.array_equal(found.features, values[sound]) and np.array_equal(found.coords, COORDS[sound])
