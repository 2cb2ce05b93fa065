"""The one thread that runs the model. Jobs take turns, so that a long one holds up another for about one chunk."""

import threading

from ultravox.engine.generate.responder import Responder, answering
from ultravox.engine.generate.rows import Row
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.listening.heard_clips import AskedClip, by_clip
from ultravox.serving.jobs import Job, Piece
from ultravox.serving.refusals import Refusal

# A pass of the encoder takes this many seconds of audio from one job, its silences counted, and ends after this many
# from all, so that running replies do not stall.
_SECONDS_A_JOB, _SECONDS_A_PASS = 30, 60
# A long clip has at most this share of the running places.
_SHARE_OF_A_JOB = 0.25


class EngineThread:
    """It runs inside a `with` block."""

    def __init__(self, responder: Responder, max_running: int) -> None:
        self._responder, self._max_running = responder, max_running
        self._jobs: list[Job] = []  # those that have not ended, the longest unserved first
        self._hearing: list[Piece] = []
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
        return not self._is_closed

    @property
    def load(self) -> dict[str, int]:
        with self._changed:
            are_running = [bool(job.running) for job in self._jobs if not job.has_left()]
        return {"running": sum(are_running), "waiting": are_running.count(False)}

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closed:
                raise Refusal("The model has stopped. The server's log has the cause.", status=503)
            self._jobs = [one for one in (*self._jobs, job) if not one.has_left()]
            self._changed.notify()

    def _to_the_back(self, job: Job) -> None:
        with self._changed:
            self._jobs.sort(key=lambda one: one is job)

    def _begin_pieces(self) -> None:
        self._hearing = [piece for piece in self._hearing if not piece.has_left()]
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.has_left()]
            self._changed.wait_for(lambda: self._jobs or len(self._responder.scheduler) or self._is_closed)
            jobs, busy = list(self._jobs), {piece.job for piece in self._hearing}
        for job in jobs:
            if len(self._hearing) + len(self._responder.scheduler) >= self._max_running:
                break
            if job.next_request and job not in busy and len(job.running) < max(self._max_running * _SHARE_OF_A_JOB, 1):
                try:
                    self._hearing.append(job.begin_piece(job.next_request))
                except Exception as error:  # its audio is read as it is needed
                    job.fail(error)
                self._to_the_back(job)

    def _next_clips(self) -> dict[Piece, list[AskedClip]]:
        taken, seconds, silence = dict[Piece, list[AskedClip]](), 0.0, self._responder.preparer.config.silent_seconds
        for piece in self._hearing:
            if seconds >= _SECONDS_A_PASS:
                break
            taken[piece], own = [], 0.0
            for clip in piece.request.clips[len(piece.heard) :]:
                if taken[piece] and own + clip.seconds + silence > _SECONDS_A_JOB:
                    break
                taken[piece].append(clip)
                if not self._responder.hear.knows(clip):
                    own, seconds = own + clip.seconds + silence, seconds + clip.seconds
        return taken

    def _hear(self, taken: dict[Piece, list[AskedClip]]) -> None:
        """If they fail together, each is tried alone."""
        try:
            heard = self._responder.hear([clip for clips in taken.values() for clip in clips])
        except Exception as error:
            for piece, clips in taken.items():
                self._hear({piece: clips}) if len(taken) > 1 else piece.fail(error)
            return
        for piece, own in zip(taken, by_clip(heard, map(len, taken.values())), strict=True):
            piece.heard += own
            self._hearing.remove(piece)
            if len(piece.heard) < len(piece.request.clips):
                self._hearing.append(piece)
            else:
                self._start(piece)

    def _start(self, piece: Piece) -> None:
        try:
            if piece.job.ask.from_whisper:
                piece.finish(Reply.in_words(piece.heard[0].whispers_text or ""))
            else:
                self._responder.scheduler.add(Row(self._responder.preparer.prepare(piece.request, piece.heard), piece))
        except Exception as error:
            piece.fail(error)

    def _fail_all(self, error: Exception) -> None:
        refusal = Refusal.of(error)
        with self._changed:
            for job in self._jobs:
                job.fail(refusal)

    def _run(self) -> None:
        try:
            with answering(self._responder.runner):
                while not self._is_closed:
                    try:
                        self._begin_pieces()
                        self._hear(self._next_clips())
                        if len(self._responder.scheduler):
                            self._responder.scheduler.step()
                    except Exception as error:  # such as a lack of memory between passes, which spoils the store
                        self._fail_all(error)
                        self._responder.start_afresh()
        except Exception as error:
            self._is_closed = True
            self._fail_all(error)
