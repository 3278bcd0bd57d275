"""Messages, requests and asyncio."""

import asyncio
import signal
import threading
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wireup_group
from ranks import PATIENCE, eventually, fails, fork, on_ranks
from wireup_group import Group

LARGE = 1 << 20


@on_ranks(2)
def test_messages_keep_their_order_tag_and_header(group: Group) -> None:
    if group.rank == 0:
        group.send(b"other", 1, 2**64 - 1)
        for length in (0, 5, LARGE):
            group.send(b"x" * length, 1, 7, header=b"h")
        return
    assert group.probe().tag == 2**64 - 1
    for length in (0, 5, LARGE):
        message = group.recv(None, 7)
        assert (message.source, message.tag, message.header, message.nbytes) == (0, 7, b"h", length)
        assert message.data == b"x" * length
    view = np.frombuffer(group.recv(0, 2**64 - 1), "u1")
    view[0] = ord("O")
    assert view.tobytes() == b"Other"


@on_ranks(3)
def test_large_arrays_go_round_a_ring(group: Group) -> None:
    before, out = (group.rank - 1) % 3, np.zeros(LARGE + 1)
    envelope = group.send_recv(np.full(LARGE, group.rank + 1.0), (group.rank + 1) % 3, out, before)
    assert (envelope.source, envelope.nbytes) == (before, 8 * LARGE)
    assert (out[:-1] == before + 1).all() and out[-1] == 0


@on_ranks(1)
def test_a_message_that_does_not_fit_stays(group: Group) -> None:
    group.send(array("i", [1, 2]), 0)
    with pytest.raises(wireup_group.Error) as caught:
        group.recv_into(bytearray(4))
    assert (caught.value.code, caught.value.needed_bytes) == ("buffer-too-small", 8)
    group.recv_into(out := array("i", [0, 0]))
    assert out.tolist() == [1, 2]


@on_ranks(2)
def test_a_large_send_is_not_copied(group: Group) -> None:
    if group.rank == 0:
        request = group.post_send(data := np.zeros(LARGE, "u1"), 1)
        data[:] = 9
        group.barrier()
        request.wait()
    else:
        group.barrier()
        assert group.recv().data[-1] == 9


@on_ranks(2)
def test_a_timeout_names_the_sender_and_gives_the_array_back(group: Group) -> None:
    out = bytearray(LARGE)
    if group.rank == 0:
        with fails("timed-out", (1,), "after 100.0ms waiting for a message"):
            group.recv_into(out, 1, timeout=0.1)
        with pytest.raises(TimeoutError):
            group.send(out, 1, timeout=0.05)
        # A bytearray refuses this while it is exported.
        out.append(0)
    group.barrier()
    group.send(b"next", 1 - group.rank)
    assert group.recv().data == b"next"


@on_ranks(1)
def test_a_request_outlasts_its_waits_and_can_be_cancelled(group: Group) -> None:
    request = group.post_recv_into(out := bytearray(2))
    with fails("timed-out"):
        request.wait(0)
    assert not request.done()
    with pytest.raises(BufferError):
        out.append(0)
    group.send(b"ab", 0)
    assert request.wait() is request.wait() and request.done() and not request.cancel() and out == b"ab"
    request = group.post_recv_into(out)
    assert request.cancel()
    out.append(0)
    with fails("cancelled"):
        request.wait()


@on_ranks(2)
def test_a_dropped_send_keeps_its_array_until_it_is_received(group: Group) -> None:
    if group.rank == 1:
        group.barrier()
        assert (np.frombuffer(group.recv()) == 3).all()
        return
    data = np.full(LARGE, 3.0)
    alive = weakref.ref(data)
    group.post_send(data, 1)
    del data
    assert alive() is not None
    group.barrier()
    eventually(lambda: group.failure() or alive() is None)
    assert alive() is None


@on_ranks(2)
def test_threads_share_a_group_and_a_request(group: Group) -> None:
    def echo(tag: int) -> None:
        for number in range(100):
            group.send(bytes([number]), 1 - group.rank, tag)
            assert group.recv(1 - group.rank, tag).data[0] == number

    shared = group.post_recv(group.rank, 99)
    with ThreadPoolExecutor(7) as pool:
        waiters = [pool.submit(shared.wait) for _ in range(3)]
        list(pool.map(echo, range(4)))
        group.send(b"all", group.rank, 99)
        assert [waiter.result().data for waiter in waiters] == [b"all"] * 3


@on_ranks(1)
def test_closing_ends_the_wait_of_another_thread(group: Group) -> None:
    request = group.post_recv()
    threading.Timer(0.05, group.close).start()
    with fails("closed"):
        request.wait(PATIENCE)
    for call in (group.barrier, group.recv, lambda: group.allreduce(bytearray(1)), lambda: group.subgroup([0])):
        with fails("closed"):
            call()
    group.close()


def test_asyncio_joins_waits_cancels_and_closes() -> None:
    async def main() -> None:
        async with await wireup_group.post_join() as group:
            peer = 1 - group.rank
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(group.post_recv(peer), 0.05)
            await group.post_barrier()
            receives = asyncio.gather(*(group.post_recv(peer, tag) for tag in range(200)))
            await asyncio.gather(*(group.post_send(bytes([tag]) * 999 * (tag + 1), peer, tag) for tag in range(200)))
            assert [message.data[-1] for message in await receives] == list(range(200))
            await group.post_allreduce(values := np.ones(LARGE))
            assert (values == 2).all()
            # A thread and a task wait for one request.
            request = group.post_recv(group.rank)
            both = asyncio.gather(request, asyncio.to_thread(request.wait))
            asyncio.get_running_loop().call_later(0.1, group.send, b"both", group.rank)
            assert [message.data for message in await both] == [b"both"] * 2
        assert group.closed

    fork(2, lambda _: asyncio.run(main()))


@on_ranks(2)
def test_send_recv_takes_arrays_that_overlap(group: Group) -> None:
    peer = 1 - group.rank
    for length in (100, 1 << 16, LARGE):
        values = np.full(length, group.rank, "i4")
        group.send_recv(values, peer, values, peer)
        assert (values == peer).all()


@on_ranks(2)
def test_a_send_recv_that_times_out_leaves_the_message(group: Group) -> None:
    if group.rank == 1:
        group.send(b"one", 0)
    else:
        group.probe(1)
        with fails("timed-out", text="after 0.1s"):
            group.send_recv(bytes(LARGE), 1, out := bytearray(3), 1, timeout=0.1)
        out.append(0)
        assert group.recv(1, timeout=0).data == b"one"
    group.barrier()


@on_ranks(1)
def test_send_recv_fails_as_soon_as_either_half_does(group: Group) -> None:
    with fails("usage"):
        group.send_recv(b"x", 5, bytearray(1), 0, timeout=5)
    with fails("usage"):
        group.send_recv(bytes(LARGE), 0, bytearray(1), 5, timeout=5)
    with fails("buffer-too-small"):
        group.send_recv(bytes(LARGE), 0, bytearray(1), 0, timeout=5)


@on_ranks(1)
def test_a_cancelled_await_leaves_a_message_that_has_arrived(group: Group) -> None:
    async def main() -> None:
        task = asyncio.ensure_future(group.post_recv_into(out := bytearray(3)))
        await asyncio.sleep(0)
        group.send(b"one", 0)
        eventually(lambda: out == b"one")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        out.append(0)

    asyncio.run(main())
    assert group.recv(timeout=0).data == b"one"
    request = group.post_recv_into(out := bytearray(3))
    group.close()
    request.cancel()
    out.append(0)


@on_ranks(1)
def test_ctrl_c_leaves_a_message_that_comes_just_after_it(group: Group) -> None:
    def interrupt_and_send() -> None:
        signal.raise_signal(signal.SIGINT)
        group.send(b"one", 0)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for receive in (group.recv, lambda: group.recv_into(bytearray(3))):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, interrupt_and_send).start()
            receive()
        assert group.recv(timeout=5).data == b"one"
