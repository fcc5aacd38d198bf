"""On PYTHONPATH, it hides llvmlite and what Windows lacks from a process and from its children."""

import os
import signal
import subprocess
import sys
import time
import types

subprocess.signal = types.SimpleNamespace(**vars(signal))  # its own POSIX side stands in for that of Windows

HIDDEN = {
    os: """sysconf fork register_at_fork sched_getaffinity sched_setaffinity killpg setsid getpgrp tcgetpgrp getuid
        geteuid pread pwrite memfd_create statvfs mkfifo nice O_ASYNC O_CLOEXEC O_NONBLOCK""",
    signal: "SIGKILL SIGHUP SIGQUIT SIGPIPE SIGALRM SIGCHLD SIGIO SIGUSR1 alarm setitimer pthread_sigmask pthread_kill",
    time: "clock_gettime CLOCK_MONOTONIC",
}
for module, names in HIDDEN.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["llvmlite", "fcntl", "resource", "termios", "pwd", "grp"]))
