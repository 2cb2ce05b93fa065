"""The one thread that runs the model. Jobs join its batch in the order that they came."""

import threading
from collections import deque

from ultravox.engine.generate.responder import Responder, answering
from ultravox.engine.generate.rows import Row
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.serving.jobs import Job

# Once a pass of the encoder has this much, later requests wait for the next, so that running replies do not stall.
_SAMPLES_A_PASS = 60 * SAMPLE_RATE


class EngineThread:
    """It runs inside a `with` block."""

    def __init__(self, responder: Responder, max_running: int) -> None:
        self._responder, self.batch, self._max_running = responder, responder.scheduler, max_running
        self._waiting: deque[Job] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> "EngineThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(not job.has_left() for job in self._waiting)

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting = deque(one for one in (*self._waiting, job) if not one.has_left())
            self._changed.notify()

    def _take(self) -> list[Job]:
        jobs: list[Job] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or len(self.batch) or self._is_closed)
            samples, room = 0, self._max_running - len(self.batch)
            while self._waiting and len(jobs) < room and samples < _SAMPLES_A_PASS:
                if not (job := self._waiting.popleft()).has_left():
                    jobs.append(job)
                    samples += sum(len(clip.waveform) for clip in job.request.clips)
        return jobs

    def _admit(self, jobs: list[Job]) -> None:
        """If they fail together, each is tried alone."""
        try:
            rows = list(map(Row, self._responder.prepare([job.request for job in jobs]), jobs))
        except Exception as error:
            if len(jobs) == 1:
                return jobs[0].fail(error)
            for job in jobs:
                self._admit([job])
        else:
            for row in rows:
                self.batch.add(row)

    def _run(self) -> None:
        with answering(self._responder.runner):
            while not self._is_closed:
                self._admit(self._take())
                if len(self.batch):
                    self.batch.step()
