"""SGLang's scheduler process, as a coroutine of ours.

Its own event loop runs in a greenlet. That hands control back at the two places where the process
would wait for the outside: before it polls for requests, and before it reads a step's result.
"""

import atexit
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import zmq
from greenlet import getcurrent, greenlet
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.distributed import parallel_state
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.server_args import ServerArgs
from torch.testing._internal.distributed import fake_pg

from testbed.adapters.sglang.arguments import server_args
from testbed.adapters.sglang.settings import Settings
from testbed.adapters.sglang.worker import DraftWorker, Forward, Worker
from testbed.core.errors import InputError

_Watch = Callable[[ScheduleBatch], AbstractContextManager[Any]]


class Mailbox(deque[Any]):
    """In place of a ZeroMQ socket."""

    def send_pyobj(self, message: Any, **_: Any) -> None:
        self.append(message)

    def recv_pyobj(self, flags: int) -> Any:
        if not self:
            raise zmq.Again
        return self.popleft()


class _Scheduler(Scheduler):
    """It replaces the sockets, the watchdog and the model, and decides nothing."""

    def __init__(self, arguments: ServerArgs, settings: Settings, forward: Forward) -> None:
        self._settings, self._forward = settings, forward
        self.inbox, self.outbox = Mailbox(), Mailbox()
        self.watch_prefill: _Watch = nullcontext
        self.watch_decode: _Watch = nullcontext
        super().__init__(arguments, SimpleNamespace(nccl_port=0))

    def init_model_config(self) -> None:
        self.model_config = model_config_of(self.server_args)
        # Its loader notes this. To find it out, SGLang would import every model that it has.
        self.model_config._resolved_model_impl = ModelImpl.SGLANG

    def init_model_execution_configs(self) -> None:
        """They choose a model's kernels."""

    def init_tp_model_worker(self) -> None:
        self.tp_worker = Worker(
            self._settings,
            self.model_config,
            self._forward,
            server_args=self.server_args,
            gpu_id=0,
            nccl_port=self.nccl_port,
            random_seed=self.server_args.random_seed,
        )

    def maybe_init_draft_worker(self) -> None:
        self.draft_worker = DraftWorker(self.tp_worker) if self._settings.drafts else None
        self.external_corpus_manager = None

    def init_ipc_channels(self, port_args: Any) -> None:
        self.recv_from_tokenizer, self.load_snapshot_writer = self.inbox, None
        self.ipc_channels = SchedulerIpcChannels(
            recv_from_tokenizer=self.inbox,
            send_to_tokenizer=SenderWrapper(self.outbox),
            send_to_detokenizer=SenderWrapper(self.outbox),
            send_metrics_from_scheduler=None,
        )

    def init_watch_dog_memory_saver_input_blocker(self) -> None:
        """The watchdog is a thread that signals the parent process when steps are slow."""
        self.memory_saver_adapter = self.input_blocker = self.recv_skipper = None

    def ingest_requests(self, stop_at_pause: bool = False) -> list[Any]:
        getcurrent().parent.switch(None)
        return super().ingest_requests(stop_at_pause)

    def process_batch_result(self, batch: ScheduleBatch, result: GenerationBatchResult) -> None:
        getcurrent().parent.switch(result)
        super().process_batch_result(batch, result)

    def get_new_batch_prefill(self, running_batch: ScheduleBatch) -> Any:
        with self.watch_prefill(running_batch):
            return super().get_new_batch_prefill(running_batch)

    def update_running_batch(self, batch: ScheduleBatch) -> ScheduleBatch | None:
        with self.watch_decode(batch):
            return super().update_running_batch(batch)

    def flush_cache(self, empty_cache: bool = True, **options: Any) -> bool:
        before = logging.root.level  # it logs a refusal there, past the logger that we quieten
        logging.root.level = logging.ERROR
        try:
            return super().flush_cache(False, **options)
        finally:
            logging.root.level = before


class Server:
    # SGLang keeps its settings in globals. They stay set until another replica needs its own.
    _active: ClassVar["Server | None"] = None
    _globals: ClassVar[ExitStack] = ExitStack()

    def __init__(self, settings: Settings, forward: Forward) -> None:
        self._variables = settings.variables
        self._context = runtime_context.get_context()
        self._loop = greenlet(partial(self._serve, settings, forward))
        # The result that the loop waits for; None if it is between two turns.
        self.awaited: GenerationBatchResult | None = None
        try:
            self.resume()
        except BaseException:
            self._deactivate()
            raise

    def resume(self) -> None:
        self.activate()
        # Its Python tree prints itself when memory runs out. Standard output is for results.
        with torch.inference_mode(), redirect_stdout(sys.stderr):
            self.awaited = self._loop.switch()

    def close(self) -> None:
        self.activate()
        if self.scheduler.enable_hierarchical_cache:  # or its cache lives as long as the process
            atexit.unregister(self.scheduler.tree_cache.shutdown)
        try:
            with torch.inference_mode():
                self._loop.throw()
        finally:
            self._deactivate()

    def activate(self) -> None:
        """Call this before any of SGLang's code."""
        if Server._active is not self:
            self._deactivate()
            Server._active = self
            self._globals.enter_context(runtime_context.use_context(self._context))
            for name, value in self._variables.items():
                self._globals.enter_context(getattr(envs, name).override(value))

    def _deactivate(self) -> None:
        Server._active = None
        self._globals.close()

    def _serve(self, settings: Settings, forward: Forward) -> None:
        try:
            arguments = server_args(settings.arguments)
            ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
            self._context = runtime_context.create_context(arguments, role="scheduler", ranks=ranks)
            self._globals.enter_context(runtime_context.use_context(self._context))
            with _process_groups():
                self.scheduler = _Scheduler(arguments, settings, forward)
        except (ValueError, AssertionError) as error:
            raise InputError(f"SGLang does not start with these settings: {error}") from error
        except TypeError as error:  # it passes that mapping to the policy's class unchecked
            if not settings.arguments.get("radix_eviction_policy_config"):
                raise
            raise InputError(f"engine.args.radix_eviction_policy_config: {error}") from error
        self.scheduler.run_event_loop()


@contextmanager
def _process_groups() -> Iterator[None]:
    """A group of one sends nothing, yet gloo would listen on a port: use PyTorch's fake groups."""
    if dist.is_initialized():
        raise InputError("the sglang engine needs a process without a torch.distributed group")
    plugins = dist.Backend._plugins
    gloo = plugins.get("GLOO")  # it is registered when first used
    plugins["GLOO"] = plugins["FAKE"]
    excepthook = sys.excepthook  # each new group wraps it, to put "[rank0]" before every line
    dist.init_process_group("fake", rank=0, world_size=1, store=fake_pg.FakeStore())
    sys.excepthook = excepthook
    try:
        yield
    finally:
        # It allows one set of groups in a process. The scheduler keeps the sizes and the ranks.
        spare = runtime_context.RuntimeContext(runtime_context.ParallelContext())
        with runtime_context.use_context(spare):
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
        del plugins["GLOO"]
        if gloo:
            plugins["GLOO"] = gloo
