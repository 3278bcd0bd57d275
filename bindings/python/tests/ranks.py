"""Runs the ranks of a test in forks of the test process, so that nothing is imported twice."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import wireup_group

# For what should happen at once, on a machine that may be very busy.
PATIENCE = 60
FORK = multiprocessing.get_context("fork")
WIREUP = str(Path(sys.executable).with_name("wireup"))
DIED = "died"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def variables(rank: int, size: int, port: int) -> dict[str, str]:
    return {"WIREUP_RANK": str(rank), "WIREUP_SIZE": str(size), "WIREUP_ROOT": f"127.0.0.1:{port}"}


def fork(size: int, work: Callable[[int], Any], absent: tuple[int, ...] = (), dying: tuple[int, ...] = ()) -> list[Any]:
    """What `work` returns on each rank that is started. Only the `dying` may end without returning."""
    port = free_port()

    def main(rank: int, results: Connection) -> None:
        os.environ.update(variables(rank, size, port))
        try:
            results.send((True, work(rank)))
        except BaseException:  # noqa: BLE001
            results.send((False, f"rank {rank}: {traceback.format_exc()}"))
            raise SystemExit(1) from None

    started = {}
    for rank in sorted(set(range(size)) - set(absent)):
        ours, theirs = FORK.Pipe(duplex=False)
        started[rank] = (FORK.Process(target=main, args=(rank, theirs)), ours)
        started[rank][0].start()
        theirs.close()
    deadline, outcomes = time.monotonic() + PATIENCE, []
    try:
        for rank, (_, results) in started.items():
            try:
                is_ready = results.poll(max(deadline - time.monotonic(), 0))
                outcomes.append(results.recv() if is_ready else (False, f"rank {rank} hangs"))
            except EOFError:
                outcomes.append((True, DIED) if rank in dying else (False, f"rank {rank} died"))
        assert all(ok for ok, _ in outcomes), "\n".join(text for ok, text in outcomes if not ok)
        for rank, (process, _) in started.items():
            process.join(PATIENCE)
            assert rank in dying or process.exitcode == 0, f"rank {rank} ended with {process.exitcode}"
    finally:
        for process, _ in started.values():
            process.kill()
            process.join()
    return [result for _, result in outcomes]


def on_ranks(size: int, **settings: Any) -> Callable[[Callable[[wireup_group.Group], Any]], Callable[[], None]]:
    """Makes a test of a function of a group."""

    def decorate(work: Callable[[wireup_group.Group], Any]) -> Callable[[], None]:
        def rank(_: int) -> None:
            with wireup_group.join(timeout=PATIENCE, **settings) as group:
                work(group)

        return lambda: fork(size, rank) and None

    return decorate


def scripts(size: int, source: str) -> list[subprocess.CompletedProcess[str]]:
    """Runs `source` in interpreters of their own, for what happens as those start and end."""
    port, command = free_port(), [sys.executable, "-c", textwrap.dedent(source)]
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(size):
            env = os.environ | variables(rank, size, port)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes)))
            stack.callback(started[-1].kill)
        outputs = [process.communicate(timeout=PATIENCE) for process in started]
    return [subprocess.CompletedProcess(it.args, it.returncode, *out) for it, out in zip(started, outputs, strict=True)]


@contextlib.contextmanager
def fails(code: str, blamed: tuple[int, ...] | None = None, text: str = "") -> Iterator[None]:
    try:
        yield
    except wireup_group.Error as error:
        assert error.code == code and blamed in (None, error.blamed) and text in str(error), (error, vars(error))
    else:
        raise AssertionError(f"there was no error {code}")


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
