import logging
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import distributed
import pytest
from support import wait_for

from wsi_pipeline.runner.workers import cluster as cluster_module
from wsi_pipeline.runner.workers import on_worker
from wsi_pipeline.runner.workers.cluster import ClusterEngine
from wsi_pipeline.runner.workers.hardware import usable_memory
from wsi_pipeline.runner.workers.worker import Crash
from wsi_pipeline.settings.sections import JobSettings
from wsi_pipeline.stages.common.errors import UsageError

ACTIONS = {}


@dataclass
class Call:
    """A task for workers inside this process. Its action is looked up, so it may hold locks."""

    action: str
    overlaps: bool = True

    def __call__(self, worker):
        return ACTIONS[self.action](worker)


@contextmanager
def threaded(workers):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(
        n_workers=workers, threads_per_worker=1, processes=False, memory_limit=0, **options
    ) as cluster:
        yield cluster


def joined(cluster):
    return closing(ClusterEngine(JobSettings(scheduler=cluster.scheduler_address), None, None))


def results(engine, tasks, on_event=print):
    return [result for _, result in engine.map(tasks, on_event)]


def test_24_workers_get_one_task_each_and_a_share_of_the_host():
    everyone = threading.Barrier(24, timeout=60)

    def meet(worker):
        everyone.wait()
        return distributed.get_worker().address, worker.index, worker.memory

    ACTIONS["meet"] = meet
    with threaded(24) as cluster, joined(cluster) as engine:
        rounds = [results(engine, [Call("meet")] * 24) for _ in range(6)]
    seen = Counter(result for each in rounds for result in each)
    assert list(seen.values()) == [6] * 24
    assert {(index, memory) for _, index, memory in seen} == {(index, usable_memory() // 24) for index in range(24)}


def test_a_worker_of_one_thread_holds_three_tasks():
    three = threading.Barrier(3, timeout=60)
    ACTIONS.update(meet=lambda _: three.wait(), rest=lambda _: 9)
    with threaded(1) as cluster, joined(cluster) as engine:
        assert sorted(results(engine, [Call("meet")] * 3 + [Call("rest")])) == [0, 1, 2, 9]


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False), (True, True)])
def test_another_job_waits_for_the_worker(first, second):
    order, release = [], threading.Event()
    ACTIONS.update(hold=lambda _: (release.wait(60), order.append("held")), after=lambda _: order.append("after"))
    with threaded(1) as cluster, joined(cluster) as one, joined(cluster) as other, ThreadPoolExecutor() as pool:
        pool.submit(results, one, [Call("hold", first)])
        wait_for(lambda: on_worker._gate._line)
        pool.submit(results, other, [Call("after", second)])
        wait_for(lambda: order or len(on_worker._gate._line) == 2)
        release.set()
    assert order == ["held", "after"]


def test_an_error_is_raised_and_the_jobs_other_tasks_stop():
    began = threading.Event()

    def endless(worker):
        began.set()
        wait_for(lambda: worker.send({"message": "still here"}))

    def wrong(_):
        began.wait(60)
        raise UsageError("wrong weights")

    ACTIONS.update(endless=endless, wrong=wrong)
    with threaded(2) as cluster, joined(cluster) as engine:
        with pytest.raises(UsageError, match="wrong weights"):
            results(engine, [Call("endless"), Call("wrong")])
        wait_for(lambda: not on_worker._gate._line)


def test_losing_the_last_worker_is_said_and_its_task_goes_to_the_next(monkeypatch):
    monkeypatch.setattr(cluster_module, "NOTICE_SECONDS", 0)
    said, began, release = [], threading.Event(), threading.Event()
    ACTIONS["hold"] = lambda _: (began.set(), release.wait(60))[1]
    with threaded(1) as cluster, joined(cluster) as engine, ThreadPoolExecutor() as pool:
        run = pool.submit(results, engine, [Call("hold")], lambda event: said.append(event["message"]))
        began.wait(60)
        cluster.sync(cluster.workers.pop(0).close, executor_wait=False)
        wait_for(lambda: any("Waiting for workers" in message for message in said))
        release.set()
        cluster.scale(1)
        assert run.result(60) == [True]
    assert "while it held 1 task" in said[0]


def test_a_successor_at_the_same_address_is_a_new_worker():
    said = []
    ACTIONS["rest"] = lambda _: 9
    with threaded(1) as cluster, joined(cluster) as engine:
        results(engine, [Call("rest")])
        cluster.workers[0].id = "successor"
        assert results(engine, [Call("rest")], said.append) == [9]
    assert "died or left" in said[0]["message"]


def test_of_three_tasks_on_a_dying_worker_only_the_guilty_one_crashes(tmp_path):
    class Mortal:
        overlaps = True

        def __init__(self, name):
            self.name = name

        def __call__(self, worker):
            import time

            with (tmp_path / self.name).open("a") as file:
                file.write(f"{os.getpid()}\n")
            while sum(path.stat().st_size > 0 for path in tmp_path.iterdir()) < 3:  # Until all three have written.
                time.sleep(0.01)
            if self.name == "guilty":
                os._exit(1)
            while len((tmp_path / self.name).read_text().split()) < 2 and self.name != "last":
                time.sleep(0.01)  # The first try lasts until the worker dies.
            return worker.index

    with closing(ClusterEngine(JobSettings(), None, 1)) as engine:
        tasks = map(Mortal, ["before", "guilty", "after", "last"])
        ended = {task.name: result for task, result in engine.map(list(tasks), print)}
    assert ended == {"before": 0, "guilty": Crash("crashed, hung or ran out of memory 4 times"), "after": 0, "last": 0}
    assert [len((tmp_path / name).read_text().split()) for name in ("before", "guilty", "after")] == [2, 4, 2]
