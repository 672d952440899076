"""Forks QNN's child processes from a server that has imported PyTorch, which takes each fresh one seconds.

They are real processes, with the real libraries. Commands that tests start as subprocesses get fresh ones, as users do.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from unittest.mock import patch

from runtime.qnn.sdk import library_folder
from runtime.system import child

SERVER, OWNER = multiprocessing.get_context("forkserver"), os.getpid()


def serve(requests, replies, log, folder, environment):
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    os.chdir(folder)
    for source, target in ((requests.fileno(), 0), (replies.fileno(), 1), (os.open(log, os.O_WRONLY), 2)):
        os.dup2(source, target)
    with open(0) as sys.stdin:
        child.serve()


class Forked:
    """What `Child` uses of a `Popen`."""

    def __init__(self, stderr, cwd, env):
        (its_requests, requests), (replies, its_replies) = SERVER.Pipe(False), SERVER.Pipe(False)
        self.process = SERVER.Process(
            target=serve, args=(its_requests, its_replies, stderr.name, cwd, env), daemon=True
        )
        with patch.dict(os.environ, env):  # the loader reads its path when the server starts
            forkserver.ensure_running()
        self.process.start()
        self.stdin, self.stdout = os.fdopen(os.dup(requests.fileno()), "wb"), os.fdopen(os.dup(replies.fileno()), "rb")
        for end in (its_requests, requests, replies, its_replies):
            end.close()
        self.kill = self.process.kill

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        self.process.join()
        return self.process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self.stdout.close()
        self.stdin.close()


class Subprocess:
    """Stands for that module in `runtime.system.child`."""

    PIPE = subprocess.PIPE

    def __init__(self):
        SERVER.set_forkserver_preload(["torch", "backends.qnn.methods", __name__])
        self.libraries = str(library_folder())

    def Popen(self, command, stdin, stdout, **options):
        if os.getpid() == OWNER and options["env"]["LD_LIBRARY_PATH"].startswith(self.libraries):
            return Forked(**options)
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, **options)
