"""An open model file with its weights in memory, and the engine that runs it in this process."""

import logging
import os
import threading
import time

from ggufio import GGUFFile
from ternary.engine.forks import forks_wait
from ternary.engine.requests import RequestReader
from ternary.engine.thread import Engine
from ternary.errors import TernaryError
from ternary.kernels import isa
from ternary.model.config import MAX_CONTEXT, read_config
from ternary.model.weights import load_weights
from ternary.tokenizer import Tokenizer, has_tokenizer

DEFAULT_CONTEXT = 32768
_SLOW_TO_LOAD_BYTES = 64 << 20

log = logging.getLogger(__name__)


class LoadedModel(RequestReader):
    def __init__(
        self,
        file: GGUFFile,
        threads: int,
        context: int | None,
        slots: int,
        full_head: bool,
        chat_template: str | None,
    ) -> None:
        started = time.perf_counter()
        self.threads, self.slots, self.isa = threads, slots, isa.choose()
        config = read_config(file)
        context = context or min(config.context, DEFAULT_CONTEXT if context is None else MAX_CONTEXT)
        super().__init__(file, read_tokenizer(file, config.vocabulary), config, context, chat_template)
        if sum(tensor.nbytes for tensor in file.tensors.values()) >= _SLOW_TO_LOAD_BYTES:
            log.info("loading %s", file.path.name)
        self.weights = load_weights(file, config, self.isa, threads, full_head)
        self._engines: dict[int, Engine] = {}
        self._locks: dict[int, threading.Lock] = {}
        self.engine()
        self.load_seconds = time.perf_counter() - started

    def engine(self) -> Engine:
        """A forked process inherits the weights but no threads, so it gets an engine of its own."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._engines:
                engine = Engine(self.config, self.weights, self.isa, self.threads, self.context, self.slots)
                self._engines = {process: engine}
            return self._engines[process]

    def stop(self) -> None:
        for engine in self._engines.values():
            engine.stop()

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
        self.file.close()


@forks_wait()
def read_tokenizer(file: GGUFFile, vocabulary: int) -> Tokenizer | None:
    if not has_tokenizer(file.metadata):
        return None
    tokenizer = Tokenizer(file.metadata)
    if len(tokenizer) > vocabulary:
        raise TernaryError(f"the tokenizer has {len(tokenizer)} tokens, but the embedding has only {vocabulary} rows")
    return tokenizer
