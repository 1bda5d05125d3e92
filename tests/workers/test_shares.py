import os
from types import SimpleNamespace

import pytest

from wsi_pipeline.runner.workers import hardware
from wsi_pipeline.runner.workers.on_worker import introduce
from wsi_pipeline.runner.workers.shares import Share, share_out

GB = 1 << 30


@pytest.fixture
def member(monkeypatch, tmp_path):
    """What a worker says on a host of 32 cores and 64 GB, in a given environment."""
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GB))

    def build(host="node", **environment):
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: host)
            patch.setattr(os, "environ", environment)
            return introduce(SimpleNamespace(id="id", name="a-string", state=SimpleNamespace(nthreads=32)))

    return build


def shares(*members, together=1):
    return list(share_out(dict(enumerate(members)), together).values())


def test_workers_share_their_own_host_only(member):
    assert shares(member(), member(), member("other")) == [
        Share(16, 32 * GB, 0),
        Share(16, 32 * GB, 1),
        Share(32, 64 * GB, 0),
    ]


def test_the_first_of_a_jobs_workers_leaves_room_for_the_rest(member):
    assert shares(member(), together=4) == [Share(8, 16 * GB, 0)]


def test_each_slurm_job_shares_out_its_own_allocation(member):
    job = {"SLURM_CPUS_PER_TASK": "8", "SLURM_MEM_PER_NODE": "16384", "CUDA_VISIBLE_DEVICES": "0,1"}
    members = [member(SLURM_JOB_ID=number, **job) for number in "7788"]
    assert shares(*members) == [Share(4, 8 * GB, index) for index in (0, 1, 0, 1)]


def test_workers_count_only_those_that_see_the_same_gpus(member):
    members = [member(CUDA_VISIBLE_DEVICES=visible) for visible in ("0,1", "2,3", "0,1", "2,3")]
    assert [share.index for share in shares(*members)] == [0, 0, 1, 1]


def test_a_replacement_takes_the_dead_workers_gpu(member):
    first, dead, third = member(), member(), member()
    shares(first, dead, third)
    assert [share.index for share in shares(member(), third, first)] == [1, 2, 0]
