import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, overviews and tables."""
    folder = os.environ.get("WSI_PIPELINE_DATA")
    if not folder:
        pytest.skip("set WSI_PIPELINE_DATA to the folder of real test data")
    return Path(folder).resolve()
