"""Starts `python -m MODULE` by forking a server that has the libraries loaded, which saves seconds each time.

What it starts is a real process, with its own arguments, folder, environment and exit status, and it can be killed.
It is no child of its caller, and shows nothing about what a fresh interpreter imports.
"""

import atexit
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from wsi_pipeline.stages.common import processes

# An interpreter or a library reads these as it loads, so only a fresh interpreter obeys a change.
READ_AT_START = ("PYTHON", "HF_", "OMP_", "CUDA_", "ONEDNN_", "ATEN_", "FSSPEC_", "DASK_")
LIBRARIES = [
    "torch", "torch._dynamo", "timm", "safetensors.torch", "zarr", "h5py", "scipy.stats", "sklearn.metrics",
    "sklearn.neighbors", "matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_svg",
    "jinja2", "filelock", "wsi_pipeline.cli", "wsi_pipeline.commands.run", "wsi_pipeline.commands.predict",
    "wsi_pipeline.commands.explain",
]  # fmt: skip
LONGEST_REQUEST = 1 << 20


class Forked:
    """A process that the server started, with the part of `subprocess.Popen`'s interface that our code uses."""

    def __init__(self, address, module, arguments, files, cwd=None):
        """`files` maps each of the new process's descriptors to the one of ours that it shall be a copy of."""
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(address)
        request = {
            "module": module,
            "arguments": arguments,
            "cwd": str(Path(cwd or ".").absolute()),
            "environment": dict(os.environ),
            "descriptors": list(files),
        }
        socket.send_fds(self._link, [json.dumps(request).encode()], list(files.values()))
        self.pid = int(self._link.recv(32))
        self.returncode = None

    def wait(self, timeout=None):
        if self.returncode is None:
            self._link.settimeout(timeout)
            self.returncode = int(self._link.recv(32))
            self._link.close()
        return self.returncode

    def kill(self):
        if self.returncode is None:
            self._link.shutdown(socket.SHUT_WR)


class ForkServer:
    """The client's side. Without an `address`, the server is started when it is first needed."""

    def __init__(self, address=None):
        self._address = address
        self._process = None
        self._starting = threading.Lock()
        self._environment = dict(os.environ)

    def suits(self):
        """Tell whether a fork would be like a fresh interpreter in the present environment."""
        return _read_at_start(os.environ) == _read_at_start(self._environment)

    def run(self, module, arguments, cwd=None, timeout=None):
        """Do what `subprocess.run` does with `capture_output` and `text`."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = Forked(self._started(), module, arguments, {1: stdout.fileno(), 2: stderr.fileno()}, cwd)
            try:
                process.wait(timeout)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())

    @contextmanager
    def starting_children(self):
        """Have the pipeline's workers and slide readers forked too."""
        processes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": self._popen})
        try:
            yield
        finally:
            processes.subprocess = subprocess

    def _popen(self, command, pass_fds, **options):
        if not self.suits():
            return subprocess.Popen(command, pass_fds=pass_fds, **options)
        module, *arguments = command[command.index("-m") + 1 :]
        return Forked(self._started(), module, arguments, {number: number for number in (1, 2, *pass_fds)})

    def _started(self):
        with self._starting:
            if self._address is None:
                folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
                atexit.register(folder.cleanup)
                address = f"{folder.name}/socket"
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                    listener.bind(address)
                    listener.listen()
                    command = [sys.executable, "-P", __file__, str(listener.fileno())]
                    self._process = subprocess.Popen(
                        command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE, env=self._environment
                    )
                self._address = address
        return self._address


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def _serve(listener):
    """Answer requests until the test process closes our standard input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        link, _ = listener.accept()
        message, received, _, _ = socket.recv_fds(link, LONGEST_REQUEST, 256)
        request = json.loads(message)
        is_reader = ".stages.slides." in request["module"]
        for name in [request["module"]] if is_reader else LIBRARIES:
            import_module(name)
        gc.freeze()  # Or each fork's first collection would copy every page.
        if os.fork() == 0:
            address = listener.getsockname()
            listener.close()
            _supervise(link, request, received, address)
        link.close()
        for descriptor in received:
            os.close(descriptor)


def _supervise(link, request, received, address):
    """Start the process, kill it when asked to, and report its id and its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        link.close()
        _become(request, received, address)
    for descriptor in received:
        os.close(descriptor)

    def kill_on_request():
        with suppress(OSError):
            link.recv(1)  # It returns when the caller shuts the link, or ends.
            os.kill(pid, signal.SIGKILL)

    with suppress(OSError):  # The caller may be gone.
        link.send(b"%d" % pid)
        threading.Thread(target=kill_on_request, daemon=True).start()
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(request, received, address):
    """Run the module as the main program of this process, and never return."""
    wanted = request["descriptors"]
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(wanted) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, wanted, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.argv[1:] = request["arguments"]
    if request["module"] == "wsi_pipeline":
        sys.path.insert(0, request["cwd"])
    else:
        sys.modules.pop(request["module"], None)
    status = 0
    try:
        with ForkServer(address).starting_children():
            runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
