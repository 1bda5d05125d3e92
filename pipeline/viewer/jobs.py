"""The jobs that the cohort page tells of: those that are running, and how the latest ones ended."""

from datetime import UTC, datetime, timedelta

from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import JobState, job_states
from wsi_pipeline.runner.records import Json

MOST_ENDED = 3


class JobWatcher:
    """Lists a folder's running jobs and its latest one, and those that have ended since the viewer started."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self._since = datetime.now(UTC).replace(microsecond=0)  # Jobs note their start to the second.
        self._seen_running: set[str] = set()

    def describe(self) -> list[Json]:
        """Return the jobs, the latest first."""
        jobs = list(job_states(self._folder))
        running = [job for job in jobs if job.state == "running"]
        self._seen_running.update(job.id for job in running)
        ended = [job for job in jobs if job.state != "running" and (job is jobs[0] or self._is_recent(job))]
        return [_describe(job) for job in running + ended[:MOST_ENDED]]

    def _is_recent(self, job: JobState) -> bool:
        return job.id in self._seen_running or datetime.fromisoformat(job.record.started) >= self._since


def _describe(job: JobState) -> Json:
    record = job.record
    ended = None
    if record.seconds is not None:
        ended = (datetime.fromisoformat(record.started) + timedelta(seconds=record.seconds)).isoformat()
    return {
        "command": record.job,
        "host": record.host,
        "started": record.started,
        "ended": ended,
        "state": job.state,
        "reason": (record.outcome or "").removeprefix("stopped: "),
        "progress": [{"title": title} | progress.model_dump() for title, progress in record.progress.items()],
    }
