"""SGLang's scheduler process, as a coroutine of ours.

Its own event loop runs in a greenlet. That hands control back at the two places where the process
would wait for the outside: before it polls for requests, and before it reads a step's result.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import zmq
from greenlet import getcurrent, greenlet
from sglang.srt import runtime_context
from sglang.srt.arg_groups.overrides import declare_resolution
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

from testbed.adapters.sglang.settings import Settings
from testbed.adapters.sglang.worker import DraftWorker, Forward, Worker
from testbed.core.errors import InputError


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

    def __init__(self, server_args: ServerArgs, settings: Settings, forward: Forward) -> None:
        self._settings, self._forward = settings, forward
        self.inbox, self.outbox = Mailbox(), Mailbox()
        super().__init__(server_args, SimpleNamespace(nccl_port=0))

    def init_model_config(self) -> None:
        super().init_model_config()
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

    def flush_cache(self, empty_cache: bool = True, **options: Any) -> bool:
        before = logging.root.level  # it logs a refusal there, past the logger that we quieten
        logging.root.level = logging.ERROR
        try:
            return super().flush_cache(False, **options)
        finally:
            logging.root.level = before


class Server:
    def __init__(self, settings: Settings, forward: Forward) -> None:
        self._variables = settings.variables
        try:
            with self._environment():
                arguments = ServerArgs(**settings.arguments)
                arguments.resolve_once()
                # It turns overlap off for drafts on a CPU, and we stand for a GPU.
                in_turn = settings.arguments["disable_overlap_schedule"]
                declare_resolution(arguments, "testbed", disable_overlap_schedule=in_turn)
                ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
                self._context = runtime_context.create_context(
                    arguments, role="scheduler", ranks=ranks
                )
            with self.active(), _process_groups():
                self.scheduler = _Scheduler(arguments, settings, forward)
        except (ValueError, AssertionError) as error:
            raise InputError(f"SGLang does not start with these settings: {error}") from error
        self._loop = greenlet(self.scheduler.run_event_loop)
        # The result that the loop waits for; None if it is between two turns.
        self.awaited: GenerationBatchResult | None = None
        self.resume()

    def resume(self) -> None:
        with self.active():
            self.awaited = self._loop.switch()

    def is_idle(self) -> bool:
        with runtime_context.use_context(self._context):
            return bool(self.scheduler.is_fully_idle())

    def close(self) -> None:
        with self.active():
            self._loop.throw()

    @contextmanager
    def active(self) -> Iterator[None]:
        """SGLang keeps its settings in globals, and each replica has its own."""
        with runtime_context.use_context(self._context), self._environment(), torch.no_grad():
            yield

    @contextmanager
    def _environment(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in self._variables.items():
                stack.enter_context(getattr(envs, name).override(value))
            yield


@contextmanager
def _process_groups() -> Iterator[None]:
    """A group of one sends nothing, yet gloo would listen on a port: use PyTorch's fake groups."""
    if dist.is_initialized():
        raise InputError("the sglang engine needs a process without a torch.distributed group")
    plugins = dist.Backend._plugins
    gloo = plugins.get("GLOO")  # it is registered when first used
    plugins["GLOO"] = plugins["FAKE"]
    dist.init_process_group("fake", rank=0, world_size=1, store=fake_pg.FakeStore())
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
