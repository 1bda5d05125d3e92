"""Seeing a list of tasks through a dask cluster whose workers come and go."""

import asyncio
import concurrent.futures
import queue
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import distributed

from wsi_pipeline.runner.workers.on_worker import Replaced, introduce, run_on_worker
from wsi_pipeline.runner.workers.placement import Placement, Ticket
from wsi_pipeline.runner.workers.shares import Member, Share, share_out
from wsi_pipeline.runner.workers.worker import Crash, Event
from wsi_pipeline.stages.common.errors import PipelineError, UsageError

POLL_SECONDS = 0.5
SCHEDULER_GONE = "The dask scheduler went away. Finished work is kept: run the command again."

Fetch = concurrent.futures.Future[Any]
"""The wait for one task's result."""


class Attempt(NamedTuple):
    """A task that is running on the worker at `address`."""

    ticket: Ticket
    address: str
    future: distributed.Future


class Dispatch:
    """One list of tasks on its way through the cluster.

    `members` holds the workers by address. It outlives this list of tasks, so that each worker keeps its GPU.
    """

    def __init__(
        self,
        client: distributed.Client,
        members: dict[str, Member],
        tasks: Sequence[Any],
        on_event: Callable[[Event], None],
    ) -> None:
        self.placement = Placement(tasks)
        self.open_workers: list[str] = []
        self._client: Any = client
        self._members = members
        self._on_event = on_event
        self._topic = f"wsi-pipeline-{uuid.uuid4().hex}"
        self._running: dict[Fetch, Attempt] = {}
        self._ended: queue.SimpleQueue[Fetch] = queue.SimpleQueue()
        client.subscribe_topic(self._topic, lambda stamped: on_event(stamped[1]))

    def update_members(self) -> Iterator[tuple[Any, Crash]]:
        """Learn which workers have left and joined, and yield the tasks that have killed too many."""
        if self._client.status != "running":
            raise PipelineError(SCHEDULER_GONE)
        try:
            loads = self._client.processing()
            unpaused = self._client.sync(self._client.scheduler.ncores_running)
            new = [address for address in loads if address not in self._members]
            answers = self._client.run(introduce, workers=new, on_error="return") if new else {}
        except OSError as error:
            raise PipelineError(SCHEDULER_GONE) from error
        for address in self._members.keys() - loads.keys():
            yield from self._lose_worker(address)
        for address, answer in answers.items():
            if isinstance(answer, Member):
                self._members[address] = answer
            elif not isinstance(answer, OSError):  # That one died before it could answer.
                raise UsageError(
                    f"The worker at {address} cannot run wsi-pipeline: {answer!r}. Install the same version there."
                )
        # Other jobs may use the cluster too, so the least busy workers come first.
        self.open_workers = sorted(self._members.keys() & unpaused.keys(), key=lambda address: len(loads[address]))

    def start_tasks(self, device: str, expected: int, together: int) -> None:
        """Give tasks to the workers that have room. `expected` workers will join in all, `together` to a host."""
        shares = share_out(self._members, together)
        cores = {address: shares[address].cores for address in self.open_workers}
        for ticket, address in self.placement.deal(cores, expected):
            self._start(ticket, address, shares[address], device)

    def results(self) -> Iterator[tuple[Any, Any]]:
        """Wait a moment for a task to end, and yield all that have."""
        ended: list[Fetch] = []
        with suppress(queue.Empty):
            while True:
                ended.append(self._ended.get(timeout=0 if ended else POLL_SECONDS))
        for fetch in ended:
            if fetch not in self._running:
                continue
            ticket, address, _ = self._running[fetch]
            try:
                result = fetch.result()
            except (Replaced, distributed.KilledWorker):
                yield from self._lose_worker(address)
            except distributed.CancelledError as error:
                raise PipelineError(SCHEDULER_GONE) from error
            else:
                self._forget(fetch)
                self.placement.finish(ticket, address)
                yield ticket.task, result

    def close(self) -> None:
        for fetch in list(self._running):
            self._forget(fetch)

    def _start(self, ticket: Ticket, address: str, share: Share, device: str) -> None:
        future = self._client.submit(
            run_on_worker,
            ticket.task,
            worker_id=self._members[address].id,
            share=share,
            device=device,
            topic=self._topic,
            alone=ticket.at_once(share.cores) == 1,
            workers=[address],
            pure=False,
        )

        async def result() -> Any:
            return await future

        # On the client's loop, because asking for a result that died with its worker never returns.
        fetch = asyncio.run_coroutine_threadsafe(result(), self._client.loop.asyncio_loop)
        self._running[fetch] = Attempt(ticket, address, future)
        fetch.add_done_callback(self._ended.put)

    def _lose_worker(self, address: str) -> Iterator[tuple[Any, Crash]]:
        del self._members[address]
        lost = [fetch for fetch, attempt in self._running.items() if attempt.address == address]
        if lost:
            self._on_event({"message": f"The worker at {address} died or left while it held {len(lost)} task(s)."})
        for fetch in lost:
            self._forget(fetch)
        for ticket in self.placement.lose(address):
            yield ticket.task, Crash(f"crashed, hung or ran out of memory {ticket.deaths} times")

    def _forget(self, fetch: Fetch) -> None:
        fetch.cancel()
        self._running.pop(fetch).future.release()
