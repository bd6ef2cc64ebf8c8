"""Thresholds of `optimize/nests/` with which a few elements make several strips and tiles."""

import pytest

SMALL_NESTS = {
    "contractions.MIN_SIDE": 1,
    "contractions.MIN_DEPTH": 1,
    "contractions.MIN_WORK": 1,
    "contractions.MIN_ROWS": 2,
    "contractions.TRIANGLE_ROWS": 3,
    "contractions.STRIP_ELEMENTS": 24,
    "tiling.MIN_LENGTH": 1,
    "tiling.MIN_WORK": 1,
    "tiling.MIN_SWEEP": 1,
    "tiling.MIN_PRODUCT": 1,
    "tiling.MIN_PASSES": 1,
    "tiling.MIN_TRANSPOSE": 1,
    "tiling.TILE_ROWS": 2,
    "tiling.TILE_COLUMNS": 4,
    "tiling.STRIP_COLUMNS": 3,
    "tiling.VECTOR": 1,
    "tiling.SHARED_COLUMNS": 2,
    "tiling.TRANSPOSED_ROWS": 2,
    "tiling.CACHED_ELEMENTS": 1,
    "versions.THREADED_WORK": 30,
}


@pytest.fixture
def small_tiles(monkeypatch):
    for name, value in SMALL_NESTS.items():
        monkeypatch.setattr(f"qiln.optimize.nests.{name}", value)
