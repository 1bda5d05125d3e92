import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from clusters import dask_cluster
from fixtures import tissue_pixels, write_small_cohort, write_svs
from kills import fault_run
from support import cli, start, states, stores, wait_for, with_startup_code

import wsi_pipeline
from wsi_pipeline.runner.workers import hardware, process
from wsi_pipeline.runner.workers.worker import Worker
from wsi_pipeline.stages.common.processes import Child

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.skipif(sys.platform != "linux", reason="sends signals and reads cgroups as on Linux"),
]

TRAP = """
import ctypes, os, openslide
detect = openslide.OpenSlide.detect_format
def trapped(path):
    if "crash" in path.name: ctypes.string_at(0)
    if "hang" in path.name: ctypes.PyDLL(None).sleep(1000)
    return detect(path)
openslide.OpenSlide.detect_format = trapped
"""


@pytest.fixture(scope="session")
def long(once, tiny):
    """Two slides of several chunks each: the command that extracts them, and an unbroken run's stores."""

    def fill(folder):
        for seed in range(2):
            write_svs(folder / f"slides/long{seed}.svs", tissue_pixels(3584, 3072, seed))
        cli("extract", "slides", "--tile-size", 128, *tiny, cwd=folder)

    folder = once("long", fill)
    return ["extract", folder / "slides", "--tile-size", 128, *tiny], stores(folder / "wsi-out")


def in_mid_slide(job):
    return wait_for(lambda: list(Path().glob("wsi-out/features/*/*.partial/progress.json")), job)


def readers_files(worker):
    return [file for reader in worker.children() for file in reader.open_files()]


def encoded_tiles():
    return sum(json.loads(path.read_text())["slides"].get("encoded", 0) for path in Path().glob("wsi-out/jobs/2*.json"))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_goes_on_inside_its_slide(long, blow, inline, capsys):
    command, unbroken = long
    job = start(*command)
    in_mid_slide(job)
    os.killpg(job.pid, signal.SIGSTOP)
    report = cli("status").stdout
    assert "Running: extract" in report and "tiles/s" in report and "tiles encoded" in report
    assert "A job is running" in cli("clean", "--yes", status=2).stderr
    os.killpg(job.pid, blow)
    if blow != signal.SIGKILL:
        os.killpg(job.pid, signal.SIGCONT)
    assert "Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == (-blow if blow == signal.SIGKILL else 128 + blow)
    assert sorted(slide["status"] for slide in states().values()) in (["partial", "pending"], ["partial"] * 2)
    wsi_pipeline.extract(command[1], tile_size=128, extractor=command[5], weights=command[7])
    assert "resuming at tile" in capsys.readouterr().err and stores("wsi-out") == unbroken


def test_a_killed_job_goes_on_inside_its_fold(project, training_flags):
    unbroken = Path("wsi-out/runs/deltamil").rename("unbroken")
    job = start("train", *training_flags[:8])
    wait_for(lambda: list(Path().glob("wsi-out/checkpoints/*/fold-1.checkpoint")), job)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    resumed = cli("train", *training_flags[:8]).stderr
    assert "fold 1: resuming after epoch" in resumed and "2 computed, 1 cached" in resumed
    for name in ("predictions.csv", "metrics.json", "model/fold-1.safetensors"):
        assert Path("wsi-out/runs/deltamil", name).read_bytes() == (unbroken / name).read_bytes()


def test_random_kills_end_with_the_unbroken_result_and_no_debris(tmp_path):
    tally = fault_run(tmp_path, kills=3, seed=0)
    assert tally.pop("finished jobs") >= 1 and tally.total() == 3 and len(tally) > 1


def test_two_jobs_share_a_folder_and_encode_nothing_twice(finished, training_flags):
    Path("labels.csv").write_text((finished / "labels.csv").read_text())
    command = ["run", finished / "slides", *training_flags, "--set"]
    with ThreadPoolExecutor() as jobs:
        list(jobs.map(lambda ahead: cli(*command, f"read_ahead={ahead}"), (True, False)))
    assert stores("wsi-out") == stores(finished / "wsi-out")
    assert encoded_tiles() == sum(slide["tiles"] for slide in states().values())
    predictions = "wsi-out/runs/deltamil/predictions.csv"
    assert Path(predictions).read_text() == (finished / predictions).read_text()
    assert os.listdir("wsi-out/runs") == ["deltamil"]


def test_three_shards_cover_each_slide_once(finished):
    for shard in range(3):
        assert "4 computed, 0 cached" in cli("tile", finished / "slides", "--shard", f"{shard}/3").stderr
        assert [slide["tiles"] is None for slide in states().values()] == [index % 3 > shard for index in range(12)]


def test_a_real_cluster_gives_the_same_stores_when_a_worker_dies_in_mid_slide(long):
    command, unbroken = long
    with dask_cluster(2, nanny=False) as (address, workers):
        job = start(*command, "--scheduler", address)
        slide = in_mid_slide(job)[0].parent.name.split(".")[0]
        (holder,) = [each for each in workers if any(slide in file.path for file in readers_files(each))]
        holder.kill()
        errors = job.communicate(timeout=600)[1]
    assert job.returncode == 0 and f"{slide}: resuming at tile" in errors, errors
    assert stores("wsi-out") == unbroken


def test_local_workers_give_the_single_process_result(finished, training_flags):
    Path("labels.csv").write_text((finished / "labels.csv").read_text())
    job = start("run", finished / "slides", *training_flags, "--workers", 2)
    wait_for(lambda: list(Path().glob("wsi-out/tissue/*")), job)
    family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    listening = {link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"}
    errors = job.communicate(timeout=600)[1]
    assert job.returncode == 0 and "Traceback" not in errors, errors
    assert listening == {"127.0.0.1"}
    assert stores("wsi-out") == stores(finished / "wsi-out")
    predictions = "wsi-out/runs/deltamil/predictions.csv"
    assert Path(predictions).read_text() == (finished / predictions).read_text()


def test_small_folds_take_a_core_each_and_outlive_a_worker(project, monkeypatch, uncharted):
    started = []

    def start_child(module):
        started.append(child := Child(module))
        if len(started) == 2:
            child.kill()
        return child

    monkeypatch.setattr("wsi_pipeline.models.training.fold.BAGS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(process, "usable_cores", lambda: 2)
    monkeypatch.setattr(process, "Child", start_child)
    predictions = Path("wsi-out/runs/deltamil/predictions.csv")
    expected = predictions.read_text()
    shutil.rmtree(predictions.parent)
    wsi_pipeline.train(labels="labels.csv", target="label", folds=3, epochs=8, device="cpu")
    assert len(started) == 3 and predictions.read_text() == expected


def test_sigterm_ends_a_local_cluster(long):
    job = start(*long[0], "--workers", 2)
    in_mid_slide(job)
    children = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    assert "Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == 143
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
    assert "partial" in {slide["status"] for slide in states().values()}


@pytest.mark.parametrize(("workers", "bad"), [(1, ["crash", "hang"]), (2, ["crash"])])
def test_a_reader_that_crashes_or_hangs_takes_down_one_slide(workers, bad):
    write_small_cohort(Path(), 4, 512, 512)
    for name in bad:
        write_svs(Path(f"slides/{name}.svs"), tissue_pixels(600, 600))
    flags = ["--workers", workers, "--set", "stall_seconds=8"]
    cli("segment", "slides", *flags, status=1, env=with_startup_code(TRAP))
    failed = {name: slide["message"] for name, slide in states().items() if slide["status"] == "failed"}
    assert list(failed) == bad and "crashed" in failed["crash"]
    assert "stopped responding" in failed.get("hang", "stopped responding")
    assert len(list(Path().glob("wsi-out/tissue/*/*.geojson"))) == 4


STICKY = """
import os, sys
if any(word.endswith("workers.process") for word in sys.orig_argv):
    from wsi_pipeline.stages.extract.encoder import Encoder
    start, calls = Encoder.start, []
    def poisoned(self, *arguments, **options):
        calls.append(None)
        if len(calls) == 4 and not os.path.exists("struck"):
            open("struck", "w").close()
            calls.append("poisoned")
        if "poisoned" in calls:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return start(self, *arguments, **options)
    Encoder.start = poisoned
"""


def test_a_sticky_cuda_error_costs_the_worker_and_no_slide(finished, tiny):
    env = with_startup_code(STICKY)
    assert "illegal memory access" in cli("extract", finished / "slides", "--tile-size", 256, *tiny, env=env).stderr
    assert stores("wsi-out") == stores(finished / "wsi-out")


def test_what_dask_notes_after_its_cluster_has_closed_is_not_shown():
    write_small_cohort(Path(), 2, 512, 512)
    late = "import atexit, logging; atexit.register(logging.getLogger('distributed.batched').info, 'Comm Closed')"
    done = cli("segment", "slides", "--workers", 2, env=with_startup_code(late))
    assert "Comm Closed" not in done.stderr


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "4096"}),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert (hardware.usable_cores(), hardware.usable_memory()) == (3, 4096)


def test_workers_take_a_gpu_each(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda number: None)
    assert [Worker(1, 0, "auto", index, print).device for index in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_job_that_slurm_refuses_is_an_error_and_not_a_wait(tmp_path, monkeypatch):
    write_small_cohort(Path(), 1, 256, 256)
    Path("sbatch").write_text("#!/bin/sh\necho 'invalid partition specified' >&2\nexit 1")
    Path("sbatch").chmod(0o755)
    Path("wsi-pipeline.toml").write_text("[slurm]\ncores = 1\nmemory = '1GB'\ninterface = 'lo'")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "invalid partition" in cli("segment", "slides", status=2).stderr
