"""Run the sbatch scripts and a [slurm] section under a real one-node Slurm, with jobs that fail on the way.

    apt-get install slurmctld slurmd slurm-client munge
    python benchmarks/slurm.py FOLDER [SCENARIO ...]

Needs root. It starts its own munged, slurmctld and slurmd in FOLDER, for a node at 127.0.0.1 that claims 32 cores and
two GPUs, and stops them at the end. Every scenario's stores and predictions must equal a plain run's.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import zarr
from fixtures import tiny_encoder_flags, tissue_pixels, write_small_cohort, write_svs
from measuring import PIPELINE

WORKFLOWS = Path(__file__).absolute().parents[1] / "workflows"
PATIENCE_SECONDS = 600
TRAINING = ["--labels", "../labels.csv", "--target", "label", "--folds", "2", "--epochs", "3"]
CONFIG = """\
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={munge}/socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=131072 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
"""
SECTION = """\
[slurm]
cores = 2
memory = "{memory}"
walltime = "00:20:00"
interface = "lo"
job_script_prologue = ["{prologue}"]
"""


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, f"{command} ended with status {done.returncode}:\n{done.stderr}"
    return done.stdout.strip()


def wait_for(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return found


def queued(*flags: str) -> list[str]:
    return call("squeue", "--noheader", "--format=%i", *flags).split()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(log: Path, *command: object) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    def cancel_all() -> None:
        if jobs := queued():
            call("scancel", *jobs)
        wait_for(lambda: not queued(), "the jobs to end")

    shutil.rmtree(folder, ignore_errors=True)
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    with ExitStack() as stack:
        munge = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        (munge / "key").write_bytes(os.urandom(128))
        (munge / "key").chmod(0o600)
        munge.chmod(0o755)
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder, munge=munge))
        # Slurm wants a device file for each GPU, and never opens it here.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        files = [f"--{name}-file={munge / name}" for name in ("key", "pid", "seed")]
        stack.enter_context(running(folder / "munged.log", "munged", "-F", f"--socket={munge}/socket", *files))
        wait_for((munge / "socket").exists, f"munged; see {folder}")
        daemons = [stack.enter_context(running(folder / f"{name}.log", name, "-D")) for name in ("slurmctld", "slurmd")]

        def idle() -> bool:
            assert all(daemon.poll() is None for daemon in daemons), f"Slurm did not start; see {folder}"
            return subprocess.run(["sinfo", "-h", "-o%T"], capture_output=True, text=True).stdout.strip() == "idle"

        wait_for(idle, f"the node; see {folder}")
        stack.callback(cancel_all)
        yield


def results() -> dict[str, Any]:
    groups = {path.name: zarr.open_group(path, mode="r") for path in Path().glob("wsi-out/features/*/*.zarr")}
    stores = {name: [group[part][:].tobytes() for part in ("features", "coords")] for name, group in groups.items()}
    return stores | {"predictions": Path("wsi-out/runs/deltamil/predictions.csv").read_text()}


def submit(script: str, *arguments: str, flags: tuple[str, ...] = ()) -> str:
    return call("sbatch", "--parsable", *flags, WORKFLOWS / f"{script}.sbatch", *arguments)


def complete(*jobs: str) -> None:
    wait_for(lambda: not queued(), "the queue to empty")
    states = call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={','.join(jobs)}").split()
    assert set(states) == {"COMPLETED"}, f"jobs {jobs} ended as {states}; see {Path.cwd()}"


def next_store() -> None:
    """Wait until one more slide is finished, so that the blow which follows falls in the middle of the work."""
    before = set(Path().glob("wsi-out/features/*/*.zarr"))
    wait_for(lambda: set(Path().glob("wsi-out/features/*/*.zarr")) - before, "another store")


def requeue(job: str) -> None:
    call("scontrol", "requeue", job)
    wait_for(lambda: job in queued("--states=PENDING"), "the job to be requeued")
    # Slurm would hold it for two minutes, but refuses its credential if it starts again at once.
    call("scontrol", "update", f"JobId={job}", "StartTime=now+12")


@contextmanager
def run_with_section(slides: list[str], section: str, status: int = 0) -> Iterator[None]:
    Path("wsi-pipeline.toml").write_text(section)
    with running(Path("run.log"), *PIPELINE, "run", *slides, *TRAINING) as run:
        yield
        assert run.wait(PATIENCE_SECONDS) == status and "Traceback" not in said(), said()
    wait_for(lambda: not queued(), "the run to cancel its jobs")
    for line in said().splitlines():
        if any(word in line for word in ("Slurm", "Waiting", "The worker")):
            print(f"    {line}")


def said() -> str:
    return Path("run.log").read_text()


def node(slides: list[str]) -> None:
    """gpu-node.sbatch, cancelled, submitted again, and then requeued"""
    cancelled = submit("gpu-node", *slides, *TRAINING)
    next_store()
    call("scancel", cancelled)
    wait_for(lambda: not queued(), "the cancelled job to end")
    assert "Stopped by SIGTERM" in Path(f"wsi-pipeline-{cancelled}.log").read_text()
    job = submit("gpu-node", *slides, *TRAINING)
    next_store()
    requeue(job)
    complete(job)
    assert "Restarts=1" in call("scontrol", "show", "job", job)
    assert Path(f"wsi-pipeline-{job}.log").read_text().count("Stopped by SIGTERM") == 1, "the first log was lost"


def array(slides: list[str]) -> None:
    """array.sbatch in two shards, then aggregate.sbatch"""
    shards = submit("array", *slides, flags=("--array=0-1",))
    complete(shards, submit("aggregate", "train", *TRAINING, flags=(f"--dependency=afterany:{shards}",)))


def faults(slides: list[str]) -> None:
    """[slurm], where a job dies at start-up, the next is requeued and then cancelled, and a third finishes"""
    with run_with_section(slides, SECTION.format(memory="4GB", prologue="mkdir died 2>/dev/null && exit 1")):
        next_store()
        (job,) = queued()
        requeue(job)
        next_store()
        assert queued() == [job], "the requeued job was replaced"
        call("scancel", job)
    assert "never brought a worker" in said() and f"job {job} has lost its worker" in said(), said()


def processes(slides: list[str]) -> None:
    """[slurm] with two workers in a job, each far over the memory at which dask would pause it"""
    with run_with_section(slides, SECTION.format(memory="400MB", prologue="true") + "processes = 2"):
        pass


def hopeless(slides: list[str]) -> None:
    """[slurm], where every job dies at start-up: an error"""
    with run_with_section(slides, SECTION.format(memory="4GB", prologue="exit 1"), status=1):
        pass
    assert "3 Slurm jobs in a row brought no worker" in said(), said()


SCENARIOS = {scenario.__name__: scenario for scenario in (node, array, faults, processes, hopeless)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; all by default")
    arguments = parser.parse_args()
    folder, scenarios = arguments.folder.absolute(), [SCENARIOS[name] for name in arguments.scenarios or SCENARIOS]
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if os.getuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        sys.exit("Run this as root, after: apt-get install slurmctld slurmd slurm-client munge")

    def enter(name: str) -> None:
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()
        os.chdir(folder / name)

    write_small_cohort(folder, 12)
    for index in range(12):  # Long enough for a blow to land, and of unequal sizes so that they end one by one.
        pixels = tissue_pixels(1024 + 128 * index, 1536, index, 0.6 * (index % 2))
        write_svs(folder / "slides" / f"s{index:02}.svs", pixels)
    slides = ["../slides", "--tile-size", "128", "--device", "cpu", *tiny_encoder_flags(folder)]
    enter("plain")
    call(*PIPELINE, "run", *slides, *TRAINING)
    plain = results()
    assert len(plain) == 13
    with one_node_slurm(folder / "slurm"):
        print(call("sinfo", "--version"))
        for scenario in scenarios:
            print(scenario.__doc__, flush=True)
            enter(scenario.__name__)
            scenario(slides)
            if scenario is not hopeless:
                assert results() == plain, f"the results in {Path.cwd()} differ from the plain run's"
                print("    12 stores and the predictions equal the plain run's.", flush=True)


if __name__ == "__main__":
    main()
