"""Runs a test's function on real CPU ranks. They fork from a server that has done the slow imports once."""

import atexit
import multiprocessing
import os
import pickle
import runpy
import socket
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warm"])


def reserved_port():
    """A port for rank 0 to listen on. Until the process ends, the system gives it to no test that runs beside it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))  # rank 0 needs it on every address
    atexit.register(holder.close)
    return holder.getsockname()[1]


def run_ranks(n, function, *args):
    """Each rank's result of a module-level function, under a launcher's variables. A rank's exception is raised."""
    return Ranks(n, function, *args).results()


class Ranks:
    def __init__(self, n, function, *args):
        paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        with mock.patch.dict(os.environ, CPU_ONLY | {"PYTHONPATH": paths}):
            forkserver.ensure_running()
        port = reserved_port() if n > 1 else 0  # one rank listens on none
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, str(rank)) for rank in range(n)]
        shared = os.environ | CPU_ONLY | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(n)}
        target = (function.__code__.co_filename, function.__name__, args)
        self.processes = [
            CONTEXT.Process(target=_main, args=(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, file, *target))
            for rank, file in enumerate(self._files)
        ]
        for process in self.processes:
            process.start()

    def wait(self, seconds=240):
        """Until all have ended. As under a launcher, one rank's failure soon ends the others."""
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.01)
        self.kill()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def results(self):
        self.wait()
        outcomes = [pickle.loads(file.read_bytes()) for file in self._files if file.exists()]
        for failed, outcome in outcomes:
            if failed:
                raise outcome
        assert len(outcomes) == len(self._files), f"exit codes: {[process.exitcode for process in self.processes]}"
        return [outcome for _, outcome in outcomes]


def _main(environment, file, module, name, args):
    os.environ.update(environment)
    try:
        outcome = False, runpy.run_path(module)[name](*args)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = True, error
    file.with_suffix(".partial").write_bytes(pickle.dumps(outcome))
    file.with_suffix(".partial").rename(file)
    os._exit(int(outcome[0]))
