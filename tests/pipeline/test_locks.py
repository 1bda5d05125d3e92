import errno
import os

import pytest

from wsi_pipeline.runner.files import locked
from wsi_pipeline.stages.common.errors import StorageError


@pytest.mark.parametrize(
    ("number", "kind", "message"),
    [
        *((number, StorageError, "no flock locks") for number in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)),
        (errno.EIO, OSError, "Input/output"),
    ],
)
def test_a_file_system_without_flock_is_named(tmp_path, monkeypatch, number, kind, message):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(kind, match=message), locked(tmp_path / "lock"):
        pass
