"""Tasks for the executor's tests, in a module that workers can import."""

import os
import signal
import time


def process_id(_):
    return os.getpid()


def obey(task, folder):
    if task == "print":
        print("noise", flush=True)
    if task == "raise":
        raise KeyError("asked to")
    if task == "hang":
        print("hanging", flush=True)
        time.sleep(100)
    if task == "die" or (task == "die once" and not (folder / "died").exists()):
        (folder / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task.upper()
