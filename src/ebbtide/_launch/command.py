"""Running another program, such as a launcher, and standing in for it."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

# What schedulers and terminals send.
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


def run_command(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Return its exit code, or minus the signal that ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the code is lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
        while process.poll() is None:
            received = signal.sigwaitinfo(awaited)
            # A terminal sends its keys' signals to the whole group, so the command has them too.
            from_keys = received.si_code > 0 and received.si_signo != signal.SIGHUP
            if received.si_signo in _PASSED_ON and not from_keys:
                process.send_signal(received.si_signo)
    except BaseException:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    return process.returncode


def end_like(status: int) -> int:
    """Die of the signal that ended the command, if one did, or else return its exit code."""
    if status >= 0:
        return status
    if -status in {*_PASSED_ON, signal.SIGKILL} - {signal.SIGQUIT}:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    return 128 - status  # As a shell has it, and with no core dump of our own.
