"""Failures, signals, forks, the interpreter's exit, and the command."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import pytest
import wireup_group
from ranks import FORK, PATIENCE, WIREUP, eventually, fails, fork, on_ranks, scripts
from wireup_group import Group


def test_importing_needs_no_other_package_and_starts_nothing() -> None:
    source = (
        "import os, sys, wireup_group; print({'numpy', 'torch'} & set(sys.modules), os.listdir('/proc/self/task')[1:])"
    )
    assert scripts(1, source)[0].stdout == "set() []\n"


def test_a_missing_rank_is_named_and_warned_of() -> None:
    def rank(_: int) -> None:
        warnings: list[str] = []
        logging.getLogger("wireup").addFilter(lambda record: warnings.append(record.getMessage()))
        with pytest.raises(wireup_group.Error) as caught:
            wireup_group.join(timeout=3)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.code, copy.blamed, copy.phase, str(copy)) == ("missing", (1,), "join", str(caught.value))
        eventually(lambda: any("rank 1" in warning for warning in warnings))

    fork(3, rank, absent=(1,))


def test_wrong_settings_are_named() -> None:
    def rank(_: int) -> None:
        with pytest.raises(TypeError, match="no setting 'ranks'"):
            wireup_group.join(ranks=1)
        with pytest.raises(TypeError, match="`size`"):
            wireup_group.join(size="two")
        with fails("settings", text="pigeon"):
            wireup_group.join(transport="pigeon")

    fork(1, rank)


def test_a_killed_rank_is_named() -> None:
    def rank(rank: int) -> None:
        with fails("peer-failed", (1,)), wireup_group.join() as group:
            group.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            group.allreduce(bytearray(1 << 20))

    fork(3, rank, dying=(1,))


@pytest.mark.parametrize("hook", ["pass", "sys.excepthook = lambda *_: None"])
def test_an_uncaught_exception_is_that_ranks_failure(hook: str) -> None:
    source = f"""
    import sys, wireup_group
    try:
        group = wireup_group.join()
        {hook}
        if group.rank == 1:
            raise ValueError("no such file")
        group.barrier()
    except wireup_group.Error as error:
        print(error.code, error.blamed, error)
    """
    ended = scripts(3, source)
    assert [it.returncode for it in ended] == [0, 1, 0]
    for it in ended[::2]:
        assert it.stdout.startswith("aborted (1,)") and "ValueError: no such file" in it.stdout, it


def test_an_exception_that_leaves_the_block_is_that_ranks_failure() -> None:
    def rank(rank: int) -> None:
        expected = pytest.raises(KeyError) if rank else fails("aborted", (1,), "KeyError: 'weights'")
        with expected, wireup_group.join() as group:
            group.recv() if rank == 0 else {}["weights"]

    fork(2, rank)


def test_an_exit_delivers_and_harms_nobody() -> None:
    source = """
    import threading, wireup_group
    group = wireup_group.join()
    part = group.subgroup([0, 1, 2])
    def wait():
        try:
            part.recv(group.rank)
        except wireup_group.Error:
            pass
    threading.Thread(target=wait, daemon=True).start()
    unanswered = group.post_recv_into(bytearray(9), group.rank)
    if group.rank == 1:
        group.post_send(bytes(1 << 22), 0)
    else:
        assert group.rank == 2 or group.recv(1).nbytes == 1 << 22
        while group.wait_event().kind != "peer-left":
            pass
        assert group.failure() is None
    """
    assert [(it.returncode, it.stderr) for it in scripts(3, source)] == [(0, "")] * 3


def test_a_forked_child_does_no_harm() -> None:
    source = """
    import os, sys, wireup_group
    group = wireup_group.join()
    request = group.post_recv(1 - group.rank)
    if os.fork() == 0:
        for call in (group.barrier, request.wait, request.cancel):
            try:
                call()
            except wireup_group.Error as error:
                print(error, flush=True)
        group.close()
        raise ValueError("the child's own")
    os.wait()
    group.send(b"alive", 1 - group.rank)
    print(bytes(request.wait()).decode())
    """
    expected = "a forked child cannot use its parent's group or agent\n" * 3 + "alive\n"
    assert [(it.returncode, it.stdout) for it in scripts(2, source)] == [(0, expected)] * 2


def interrupt(call: Callable[[], object]) -> None:
    """That this works at all shows that the wait releases the GIL."""
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call()


def test_ctrl_c_ends_every_wait() -> None:
    done = FORK.Event()

    def rank(rank: int) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = wireup_group.join()
        parts = [group.subgroup([0, 1]) for _ in range(3)]
        if rank == 1:
            assert done.wait(PATIENCE)
            return
        data = bytearray(1 << 20)
        interrupt(lambda: wireup_group.join(root="127.0.0.1:1", rank=1))
        for call in (group.recv, group.probe, group.post_recv(1, 5).wait, parts[0].barrier):
            interrupt(call)
        interrupt(lambda: group.recv_into(data))
        interrupt(lambda: group.send(data, 1))
        interrupt(lambda: parts[1].split(0))
        interrupt(lambda: parts[2].allreduce(data))
        data.append(0)
        group.abort("the test is over")
        done.set()

    fork(2, rank)


@on_ranks(1)
def test_a_signal_that_raises_nothing_ends_no_wait(group: Group) -> None:
    signal.signal(signal.SIGALRM, lambda *_: group.send(b"from the handler", 0))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    assert group.recv().data == b"from the handler"


def test_the_command_is_installed() -> None:
    checked = subprocess.run([WIREUP, "check", "-n", "3", "--json"], capture_output=True, text=True, check=True)
    assert [json.loads(line)["ok"] for line in checked.stdout.splitlines()] == [True] * 3
    assert subprocess.run([WIREUP, "nonsense"], capture_output=True, check=False).returncode == 2
    source = "import sys, wireup_group; sys.exit(3 * wireup_group.join().rank)"
    assert subprocess.run([WIREUP, "run", "-n", "2", "--", sys.executable, "-c", source], check=False).returncode == 3
