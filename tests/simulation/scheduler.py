"""Simulated time, processes and threads, on one trio loop.

A process is the set of tasks that have it in their context. The scheduler runs the ready tasks in
a seeded order, holds back those of a frozen process, and drops those of a dead one. So a crash runs
no `finally` block, just as a real one runs none.
"""

import contextvars
import functools
import heapq
import itertools
import threading

import outcome
import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled

STEP_SECONDS = 5e-6  # that each round of ready tasks takes

current_process = contextvars.ContextVar("process", default=None)


class Process:
    """One run of a daemon, from its start to its crash."""

    def __init__(self, host, disk):
        self.host = host
        self.disk = disk
        self.alive = True
        self.frozen_until = 0.0
        self.kernel = None  # which matters only to a mount

    def spawn(self, function, *arguments):
        context = contextvars.Context()
        context.run(current_process.set, self)
        trio.lowlevel.spawn_system_task(function, *arguments, context=context)


class Scheduler(trio.abc.Clock):
    """trio's clock and its order of tasks. Time jumps ahead whenever no task is ready."""

    def __init__(self, chance):
        self.now = 0.0
        self.ready = None  # trio's queue of tasks, once it runs
        self._chance = chance
        self._timers = []
        self._numbers = itertools.count()

    def at(self, when, action):
        """Calls `action` between tasks, at that time."""
        heapq.heappush(self._timers, (when, next(self._numbers), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    async def sleep(self, seconds):
        """Does what `trio.sleep` does, without the cost of a cancel scope."""
        waiter = Waiter()
        self.at(self.now + seconds, waiter.wake)
        await waiter.wait()

    def start_clock(self):
        pass

    def current_time(self):
        return self.now

    def deadline_to_sleep_time(self, deadline):
        while not self.ready:
            if not self._timers or self._timers[0][0] > deadline:
                self.now = max(self.now, deadline)
                break
            self._fire()
        return 0

    def shuffle(self, tasks):
        """trio calls this with the tasks that it is about to run."""
        self.now += STEP_SECONDS
        while self._timers and self._timers[0][0] <= self.now:
            self._fire()
        tasks[:] = filter(self._may_run, tasks)
        if len(tasks) > 1:
            self._chance.shuffle(tasks)

    def _fire(self):
        when, _, action = heapq.heappop(self._timers)
        self.now = max(self.now, when)
        action()

    def _may_run(self, task):
        process = task.context.get(current_process)
        if process is None:
            return True
        if process.alive and process.frozen_until > self.now:
            self.at(process.frozen_until, lambda: self.ready.append(task))
            return False
        return process.alive


class Waiter:
    """A place for one task to wait. Waking it while none waits does nothing."""

    _task = None

    async def wait(self):
        self._task = current_task()
        await wait_task_rescheduled(self._abort)

    def wake(self):
        task, self._task = self._task, None
        if task:
            reschedule(task)

    def _abort(self, _):
        self._task = None
        return Abort.SUCCEEDED


class Threads:
    """Runs blocking code in real threads, but only while the loop waits for it, so that nothing
    runs in parallel. A task stands for each thread, and does its waiting for it."""

    def __init__(self, scheduler, chance):
        self._scheduler = scheduler
        self._chance = chance
        self._idle = []
        self.running = None

    async def run_sync(self, function, *arguments, limiter=None, **_):
        """Stands in for `trio.to_thread.run_sync`."""
        await self._scheduler.sleep(self._chance.expovariate(1000))
        return await self._run(functools.partial(function, *arguments), cancellable=True)

    def start(self, function):
        current_process.get().spawn(self._run, function)

    def wait(self, waiting):
        """Blocks the calling thread until the async function `waiting` has returned."""

        async def shielded():
            with trio.CancelScope(shield=True):
                return await waiting()

        return self.running.ask(shielded if self.running.cancellable else waiting)

    def check_cancelled(self):
        self.running.ask(trio.lowlevel.checkpoint_if_cancelled)

    async def _run(self, function, cancellable=False):
        thread = self._idle.pop() if self._idle else _Thread()
        thread.cancellable = cancellable
        message = functools.partial(contextvars.copy_context().run, function)
        while True:
            self.running = thread
            message = thread.resume(message)
            self.running = None
            if isinstance(message, outcome.Outcome):
                self._idle.append(thread)
                return message.unwrap()
            message = await outcome.acapture(message)


class _Thread(threading.Thread):
    """Takes turns with the loop. Each hands the other a message along with the turn."""

    def __init__(self):
        super().__init__(daemon=True)
        self._its_turn, self._loops_turn = threading.Lock(), threading.Lock()
        self._its_turn.acquire()
        self._loops_turn.acquire()
        self.start()

    def run(self):
        self._its_turn.acquire()
        while True:
            self._pause(outcome.capture(self._message))

    def resume(self, message):
        self._message = message
        self._its_turn.release()
        self._loops_turn.acquire()
        return self._message

    def ask(self, waiting):
        self._pause(waiting)
        return self._message.unwrap()

    def _pause(self, message):
        self._message = message
        self._loops_turn.release()
        self._its_turn.acquire()
