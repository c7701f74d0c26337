"""Calls that end while the server is stopped. One that waited for it would hang its test."""

import asyncio
import contextlib
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import libstage
from libstage import aio
from waiting import PATIENCE, ctrl_c_once_waiting, until, until_parked

SOON = 0.01
LARGE = np.arange(5000)
MANY = np.arange(50000)
CALLS = {
    "pop": lambda m, **soon: m.pop(0, **soon),
    "lease": lambda m, **soon: m.lease(**soon),
    "pop_many of a count": lambda m, **soon: m.pop_many(5, **soon),
    "pop_many key by key": lambda m, **soon: m.pop_many(2**20, **soon),
    "pop_many of keys": lambda m, **soon: m.pop_many([0, 1], **soon),
    "pop_many that needs a ring": lambda m, **soon: m.pop_many(range(500), **soon),
    "pop_batch": lambda m, **soon: m.pop_batch(5, **soon),
    "lease_many": lambda m, **soon: m.lease_many(5, **soon),
    "latest": lambda m, **soon: m.latest(**soon),
    "put_batch": lambda m, **soon: m.put_batch([1, 2], [[1, 2]], **soon),
    "put_batch that needs a buffer": lambda m, **soon: m.put_batch([1], [[MANY]], **soon),
    "put": lambda m, **soon: m.put(1, 1, **soon),
    "put that needs a buffer": lambda m, **soon: m.put(1, LARGE, **soon),
    "put_many": lambda m, **soon: m.put_many([(1, 1), (2, LARGE)], **soon),
    "empty": lambda m, **soon: session_of(m).empty(5000, "int8", wait=True, **soon),
    "map": lambda m, **soon: session_of(m).map("absent", wait=True, **soon),
}


def session_of(m):
    return aio.Session(m.sync.session) if isinstance(m, aio.Map) else m.session


@pytest.fixture
def watcher(server):
    """A handle of another session on a map that holds key 0."""
    with libstage.open(server.endpoint) as session:
        made = session.map("m", ["int64"], capacity=3)
        made.put(0, 0)
        yield made
        session.remove("m")


@pytest.fixture
def m(server, watcher):
    with libstage.open(server.endpoint, grace=0.05, peer_timeout=10 * PATIENCE) as session:
        yield session.map("m")


def assert_nothing_changed(m, watcher):
    with watcher.lease(timeout=PATIENCE) as lease:
        assert (lease.key, lease.deliveries) == (0, 1)
    m.session.close()
    until(lambda: watcher.session.stats()["clients"] == 2)  # the host and the watcher
    assert watcher.size() == 0


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_a_timeout_holds(server, m, watcher, call, awaited):
    with server.stopped(), pytest.raises(libstage.Timeout) as caught:
        if awaited:
            asyncio.run(CALLS[call](aio.Map(m), timeout=SOON))
        else:
            CALLS[call](m, timeout=SOON)
    assert caught.type is libstage.Timeout
    assert_nothing_changed(m, watcher)


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_needs_no_answer(server, m, watcher, call):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with server.stopped(), pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, SOON)
            CALLS[call](m)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_nothing_changed(m, watcher)


NEVER_PARK = {
    "size": lambda m: m.size(),
    "finish": lambda m: m.finish(),
    "drop": lambda m: m.drop(0),
    "maps": lambda m: m.session.maps(),
    "empty": lambda m: m.session.empty(5000, "int8"),
    "map": lambda m: m.session.map("m"),
    "a new ring": lambda m: m.pop_many(range(500)),
}


@pytest.mark.parametrize("call", NEVER_PARK)
def test_a_signal_that_does_not_end_the_sleep_is_noticed(server, m, watcher, call):
    """Another thread takes this one. So it is with one that comes just before the sleep."""
    with server.stopped(), pytest.raises(KeyboardInterrupt):
        threading.Timer(SOON, signal.raise_signal, [signal.SIGINT]).start()
        NEVER_PARK[call](m)
    assert not m.stats()["finished"]
    assert_nothing_changed(m, watcher)


@pytest.mark.parametrize("closing", ["handle", "session"])
def test_a_close_ends_calls_that_wait_for_an_answer_or_a_ring(server, m, watcher, closing):
    calls = [NEVER_PARK[call] for call in ("size", "finish", "a new ring")] + 3 * [CALLS["pop"]]
    with ThreadPoolExecutor(len(calls)) as threads, server.stopped():
        running = [threads.submit(call, m) for call in calls]
        assert not wait(running, SOON).done
        (m if closing == "handle" else m.session).close()
        assert {type(each.exception(PATIENCE)) for each in running} == {libstage.Closed}


def test_a_handler_may_ask_for_a_ring_while_its_call_waits_for_one(server, m):
    def handler(*_):
        server.process.send_signal(signal.SIGCONT)
        m.put_many([(1, 1)])
        with pytest.raises(libstage.Timeout, match="absent"):
            m.pop_many(range(1000, 1500), timeout=0)
        m.abort("handled")

    before = signal.signal(signal.SIGALRM, handler)
    with server.stopped(), pytest.raises(libstage.Aborted, match="handled"):
        signal.setitimer(signal.ITIMER_REAL, SOON)
        m.pop_many(range(2, 500))
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("call", CALLS)
def test_a_cancel_needs_no_answer(server, m, watcher, call):
    async def main():
        with pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(CALLS[call](aio.Map(m)), SOON)
        assert caught.type is TimeoutError

    with server.stopped():
        asyncio.run(main())
    assert_nothing_changed(m, watcher)


def helper_threads():
    return {thread for thread in threading.enumerate() if thread.name == "libstage.aio"}


@pytest.mark.parametrize("call", ["pop", "put", "pop_many that needs a ring"])
def test_cancelled_calls_share_the_ring_that_is_being_made(server, m, watcher, call):
    async def main():
        before = helper_threads()
        with server.stopped():
            for _ in range(300):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(CALLS[call](aio.Map(m)), SOON / 10)
            assert len(helper_threads() - before) == 1
            waiting = asyncio.create_task(aio.Map(m).get(0))
        assert await asyncio.wait_for(waiting, PATIENCE) == (0,)

    asyncio.run(main())
    assert_nothing_changed(m, watcher)


@pytest.mark.parametrize(
    "query",
    [
        lambda m: m.size(),
        lambda m: m.contains(0),
        lambda m: m.entries(),
        lambda m: session_of(m).stats(),
        lambda m: aio.open(m.sync.session.endpoint, peer_timeout=10 * PATIENCE),
    ],
    ids=["size", "contains", "entries", "stats", "open"],
)
def test_a_cancelled_query_leaves_no_thread(server, m, watcher, query):
    async def main():
        for _ in range(5):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(query(aio.Map(m)), SOON)

    before = helper_threads()
    with server.stopped():
        asyncio.run(main())
        until(lambda: helper_threads() <= before)
    assert m.size() == 1
    assert_nothing_changed(m, watcher)


def test_a_loop_that_leaves_a_large_ring_busy_ends_without_an_answer(server, watcher):
    async def cancel_a_batch(m):
        reading = asyncio.create_task(m.pop_many(range(1, 500)))
        await asyncio.to_thread(until_parked, watcher, 499)
        stack.enter_context(server.stopped())
        reading.cancel()
        await asyncio.wait([reading])

    def run_and_drop_its_rings(m):
        asyncio.run(cancel_a_batch(aio.Map(m)))
        m._opened.connection.drain()  # As the thread's next call does.
        gc.collect()

    with libstage.open(server.endpoint, grace=10 * PATIENCE) as session:
        with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
            threads.submit(run_and_drop_its_rings, session.map("m")).result(PATIENCE)
        until_parked(watcher, 0)


def test_calls_that_wait_their_turn_for_a_ring_do_not_poll(server, m, watcher):
    clocks = []

    def ask():
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        return m.size()

    def all_rest():
        before = list(map(time.clock_gettime_ns, clocks))
        time.sleep(2 * SOON)
        return len(before) == 6 and before == list(map(time.clock_gettime_ns, clocks))

    with ThreadPoolExecutor(6) as threads:
        with server.stopped():
            asked = [threads.submit(ask) for _ in range(6)]
            until(all_rest)
        assert [each.result() for each in asked] == [1] * 6


def test_a_cancelled_finish_still_goes_ahead(server, m, watcher):
    async def main():
        with server.stopped():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(aio.Map(m).finish(), SOON)
            await asyncio.sleep(30 * SOON)  # A query would be interrupted in this time.

    asyncio.run(main())
    until(lambda: watcher.stats()["finished"])


def test_a_call_that_does_not_wait_gives_up_after_the_peer_timeout(server, watcher):
    with libstage.open(server.endpoint, grace=PATIENCE, peer_timeout=0.5) as session:
        m = session.map("m")
        with server.stopped(), pytest.raises(libstage.Timeout):
            m.pop(0, timeout=0)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("many", [False, True])
def test_a_put_that_the_server_has_begun_is_unanswered(server, m, watcher, awaited, many):
    def put(target):
        return target.put_many([(3, 3)], timeout=0.5) if many else target.put(3, 3, timeout=0.5)

    watcher.put_many([(1, 1), (2, 2)])
    with ThreadPoolExecutor() as threads:
        ending = threads.submit(lambda: asyncio.run(put(aio.Map(m))) if awaited else put(m))
        until_parked(watcher)
        with server.stopped():
            error = ending.exception(PATIENCE)
    assert isinstance(error, libstage.Unanswered) and list(error.unanswered) == [0] * many


def test_an_interrupted_batch_returns_all_that_it_had_taken(server, m, watcher):
    def interrupt():
        watcher.put_many((key, np.full(64, key)) for key in range(1, 999))
        until(lambda: (watcher.size(), watcher.stats()["parked_reads"]) == (0, 1))
        with server.stopped():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
            assert ended.wait(PATIENCE)

    ended, before = threading.Event(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    with ThreadPoolExecutor() as threads:
        with pytest.raises(KeyboardInterrupt):
            interrupter = threads.submit(interrupt)
            m.pop_many(range(1000))
        ended.set()
        signal.signal(signal.SIGALRM, before)
        interrupter.result()
    until(lambda: watcher.size() == 999)
    assert [key for key, _ in watcher.pop_many(999)] == list(range(999))


@pytest.mark.parametrize("closing", ["handle", "session"])
def test_a_close_on_another_thread_ends_the_awaits(server, m, watcher, closing):
    async def main():
        task = asyncio.create_task(aio.Map(m).pop(0))
        await asyncio.sleep(SOON)
        await asyncio.to_thread((m if closing == "handle" else m.session).close)
        with pytest.raises(libstage.Closed):
            await task

    with server.stopped():
        asyncio.run(main())
    assert_nothing_changed(m, watcher)


def test_the_loop_waits_for_no_ack_statistics_or_close(server, m, watcher):
    async def main():
        source = aio.Map(m)
        await source.put_many([(1, 1), (2, 2)])
        acked, nacked, dropped = [await source.lease() for _ in range(3)]
        with server.stopped():
            acked.ack()
            nacked.nack()
            del dropped
            gc.collect()
            opening = aio.open(server.endpoint)
            for call in (source.stats(), source.contains(0), session_of(source).pools(), opening):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, SOON)
        items = [await source.popitem(timeout=PATIENCE) for _ in range(2)]
        assert sorted(key for key, _ in items) == [1, 2] and not await source.size()
        with server.stopped():
            await session_of(source).close()

    asyncio.run(main())


def lease_with_no_ring_to_spare(m):
    lease = m.lease()
    m.put_many([])  # A batch keeps the ring that the lease came on.
    return lease


@pytest.mark.parametrize("how", ["timeout", "ctrl-c"])
def test_an_ack_that_gives_up_is_still_applied(server, watcher, how):
    peer_timeout = 0.5 if how == "timeout" else 10 * PATIENCE
    with libstage.open(server.endpoint, grace=0.05, peer_timeout=peer_timeout) as session:
        lease = lease_with_no_ring_to_spare(session.map("m"))
        with server.stopped(), pytest.raises((libstage.Unanswered, KeyboardInterrupt)) as caught:
            with ctrl_c_once_waiting() if how == "ctrl-c" else contextlib.nullcontext():
                lease.ack()
        assert (caught.type is KeyboardInterrupt) == (how == "ctrl-c")
        until(lambda: watcher.size() == 0)


def test_an_ack_notices_a_signal_that_does_not_end_its_sleep(server, watcher):
    """Another thread takes this one. So it is with one that comes just before the sleep."""
    with libstage.open(server.endpoint, peer_timeout=10 * PATIENCE) as session:
        lease = lease_with_no_ring_to_spare(session.map("m"))
        with server.stopped(), pytest.raises(KeyboardInterrupt), ctrl_c_once_waiting(False):
            lease.ack()
        until(lambda: watcher.size() == 0)


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_the_acks_of_a_batch_that_gives_up_are_still_applied(server, m, how, count):
    async def cancelled():
        leases = await aio.Map(m).lease_many(count)
        with server.stopped(), pytest.raises(TimeoutError):
            await asyncio.wait_for(leases.__aexit__(None, None, None), SOON)

    m = m.session.map(f"{how} {count}", ["int64"])
    m.put_batch(None, np.arange(count))
    if how == "cancel":
        asyncio.run(cancelled())
    else:
        leases = m.lease_many(count)
        with server.stopped(), pytest.raises(KeyboardInterrupt), ctrl_c_once_waiting(), leases:
            pass
    until(lambda: m.size() == 0)


@pytest.mark.parametrize("closed", [False, True])
def test_a_lease_that_is_dropped_needs_no_answer(server, m, watcher, closed):
    lease = lease_with_no_ring_to_spare(m)
    if closed:
        m.close()
    with server.stopped():
        del lease
    assert watcher.lease(timeout=PATIENCE).deliveries == 2


@pytest.mark.parametrize("how", ["one", "many", "awaited"])
def test_an_ack_after_its_handle_has_closed_is_still_applied(server, m, watcher, how):
    async def awaited():
        lease = await aio.Map(m).lease()
        m.close()
        with server.stopped(), pytest.raises(libstage.Unanswered):
            await lease.ack()

    if how == "awaited":
        asyncio.run(awaited())
    else:
        if how == "many":
            m.put_many([(1, 1), (2, 2)])
        block = m.lease_many(3) if how == "many" else m.lease()
        m.close()
        with server.stopped(), pytest.raises(libstage.Unanswered), block:
            pass
    until(lambda: watcher.size() == 0)


def test_acks_that_wait_for_a_ring_outlast_their_session(server, m, watcher):
    m.put_many([(1, 1), (2, 2)])
    leases = [lease_with_no_ring_to_spare(m) for _ in range(3)]
    with ThreadPoolExecutor() as threads, server.stopped():
        acks = [threads.submit(lease.ack) for lease in leases]
        until(lambda: not any(lease._result.owns() for lease in leases))
        m.session.close()
        assert [type(ack.exception()) for ack in acks] == [libstage.Closed] * 3
    until(lambda: watcher.size() == 0)


def test_a_failed_writer_is_reported_though_a_thread_is_using_its_handle(server, m, watcher):
    session = m.session
    writer = session.map("m", watched=True)
    with ThreadPoolExecutor() as threads, server.stopped():
        asking = threads.submit(writer.size)
        assert not wait([asking], 10 * SOON).done
        with pytest.raises(ZeroDivisionError), session:
            raise ZeroDivisionError
    with pytest.raises(libstage.WriterDied):
        watcher.pop(1, timeout=PATIENCE)


def test_what_a_closed_session_has_left_queued_still_takes_effect(server, m, watcher):
    writer, lease = m.session.map("m", watched=True), m.lease(0)
    with server.stopped(), pytest.raises(KeyboardInterrupt), m.session, ctrl_c_once_waiting(False):
        lease.ack()
    del writer
    until(lambda: 0 not in watcher)
    with pytest.raises(libstage.WriterDied):
        watcher.pop(2, timeout=PATIENCE)


@pytest.mark.parametrize("call", [("map", "m"), ("empty", 1 << 20, "int8")])
def test_an_await_that_never_parks_gives_up_after_the_peer_timeout(server, watcher, call):
    with libstage.open(server.endpoint, peer_timeout=0.5) as session:
        awaited = getattr(aio.Session(session), call[0])(*call[1:])
        with server.stopped(), pytest.raises(libstage.Timeout):
            asyncio.run(asyncio.wait_for(awaited, PATIENCE))


@pytest.mark.parametrize("stopped", [False, True])
def test_a_drop_comes_after_the_read_that_was_cancelled_before_it(server, m, watcher, stopped):
    async def main(awaited):
        reply = asyncio.create_task(awaited.pop(1))
        await asyncio.to_thread(until_parked, watcher)
        watcher.put(1, 1)  # The pop has it, and the loop has yet to see that.
        with server.stopped() if stopped else contextlib.nullcontext():
            reply.cancel()
            if not stopped:
                return await awaited.drop(1)
            dropping = asyncio.create_task(awaited.drop(1))
            assert not (await asyncio.wait([dropping], timeout=10 * SOON))[0]
        return await dropping

    m.size()  # This makes the ring that a drop goes on.
    assert asyncio.run(main(aio.Map(m))) and 1 not in watcher
