"""The waiting queue: a heap, so that no step pays for its length."""

from heapq import heapify, heappop, heappush
from typing import Any

from testbed.core.policy import QueuePolicy
from testbed.engine.job import Job


class WaitingQueue:
    def __init__(self, policy: QueuePolicy) -> None:
        self.size = 0
        self._key = policy.key
        self._heap: list[tuple[Any, int, Job]] = []
        self._entries = 0

    def push(self, job: Job, first: bool = False) -> None:
        """Queue a job behind those with its key, or ahead of them."""
        self._entries += 1
        heappush(self._heap, (self._key(job), -self._entries if first else self._entries, job))
        job.queued = True
        self.size += 1

    def head(self) -> Job:
        heap = self._heap
        while not heap[0][2].queued:
            heappop(heap)
        return heap[0][2]

    def pop(self) -> None:
        """Take out the job that `head` has just returned."""
        self.discard(heappop(self._heap)[2])

    def discard(self, job: Job) -> None:
        """Take out a job. Its entry goes when it reaches the head, or when most are like it."""
        job.queued = False
        self.size -= 1
        if len(self._heap) > 2 * self.size + 64:
            self._heap = [entry for entry in self._heap if entry[2].queued]
            heapify(self._heap)
        elif not self.size:
            self._heap.clear()
