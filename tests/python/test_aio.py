"""libstage.aio."""

import asyncio
import contextlib
import gc
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import libstage
from libstage import _core, aio
from trees import SOURCE
from waiting import until


@pytest.fixture(params=["hosted", "connected"])
def numbers(request, session):
    made = session.map("numbers", ["int64"])
    with libstage.open(session.endpoint) as client:
        yield aio.Map(made if request.param == "hosted" else client.map("numbers"))


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def parked(numbers, count):
    while numbers.sync.stats()["parked_reads"] != count:
        await asyncio.sleep(0)


def test_each_operation(numbers):
    async def main():
        assert [await numbers.put(None, n) for n in (5, 6, 7, 8)] == [0, 1, 2, 3]
        assert await numbers.get(1) == await numbers.pop(1) == (6,)
        with await numbers.lease(2) as (key, values):
            assert (key, values) == (2, (7,))
        with pytest.raises(libstage.Timeout):
            await numbers.pop(1, timeout=0.01)
        with pytest.raises(libstage.DTypeError):
            await numbers.put(1, 0.5)
        numbers.sync.finish()
        return [item async for item in numbers]

    assert run(main()) == [(0, (5,)), (3, (8,))]
    assert numbers.sync.size() == 0


@pytest.mark.parametrize(
    "numbers, by_key, count",
    [("hosted", True, 10_000), ("connected", False, 1000)],
    indirect=["numbers"],
)
def test_many_awaits_share_one_thread(numbers, by_key, count, monkeypatch):
    if not by_key:
        monkeypatch.setattr("libstage._call.LARGE_RING", 128)  # so that they fill several rings

    async def main():
        threads = len(os.listdir("/proc/self/task"))
        reads = asyncio.gather(
            *(numbers.pop(key) if by_key else numbers.popitem() for key in range(count))
        )
        await parked(numbers, count)
        until(lambda: len(os.listdir("/proc/self/task")) <= threads)
        await asyncio.gather(*(numbers.put(key, key) for key in range(count)))
        return [int(read[0] if by_key else read[1][0]) for read in await reads]

    assert sorted(run(main())) == list(range(count))
    assert numbers.sync.size() == 0


@pytest.mark.parametrize("turns", range(3))
@pytest.mark.parametrize(
    "read", [lambda m: m.pop(1), lambda m: m.pop_many(3), aio.Map.popitem, aio.Map.lease]
)
def test_a_read_that_is_cancelled_after_its_put_takes_nothing(numbers, read, turns):
    async def main():
        task = asyncio.create_task(read(numbers))
        await parked(numbers, 1)
        numbers.sync.put(1, 10)
        numbers.sync.finish()
        for _ in range(turns):
            await asyncio.sleep(0)
        if not task.cancel():
            assert turns
            return False
        with pytest.raises(asyncio.CancelledError):
            await task
        return True

    if run(main()):
        with libstage.open(numbers.sync.session.endpoint) as other:
            assert other.map("numbers").pop(1, timeout=60) == (10,)


def test_random_cancels_lose_and_repeat_nothing(numbers):
    def produce():
        for key in range(500):
            numbers.sync.put(key, key)
        numbers.sync.finish()

    async def consume(seen, chance):
        while True:
            task = asyncio.create_task(numbers.popitem())
            for _ in range(chance.randrange(5)):
                await asyncio.sleep(0)
            # Not always, or a server that is slow to answer would never get a tuple through.
            if chance.randrange(3):
                task.cancel()
            try:
                seen.append((await task)[0])
            except asyncio.CancelledError:
                if asyncio.current_task().cancelling():
                    raise
            except libstage.Finished:
                return

    async def main():
        seen = []
        consumers = (consume(seen, random.Random(seed)) for seed in range(4))
        await asyncio.gather(asyncio.to_thread(produce), *consumers)
        return seen

    assert sorted(run(main())) == list(range(500))


def test_a_pop_takes_chosen_fields_and_may_write_to_them(session):
    async def main():
        async with await aio.open(session.endpoint) as client:
            pairs = await client.map("pairs", ["int64", "int64"], names=["x", "y"])
            for key in range(100):
                await pairs.put(0, [np.arange(1000), key])
                _, (y,) = await pairs.popitem(["y"])
                (x,) = await pairs.pop(0, ["x"])
                assert (y, x[999], y.flags.writeable) == (key, 999, True)
                # A blocking call does not pass the pop's acknowledgement.
                assert pairs.sync.size() == 0

    run(main())


def test_batches(numbers):
    async def main():
        assert await numbers.put_many((None, n) for n in range(300)) == list(range(300))
        assert await numbers.pop_many([7, 5]) == [(7, (7,)), (5, (5,))]
        with pytest.raises(libstage.Timeout):
            await numbers.pop_many([0, 7], timeout=0.01)
        with pytest.raises(libstage.AlreadyExists) as caught:
            await numbers.put_many([(7, 7), (8, 8)])
        assert caught.value.partial == [(0, 7)]
        late = asyncio.create_task(numbers.pop_many([5, 0]))
        await parked(numbers, 1)
        await numbers.put(5, 5)
        assert [key for key, _ in await late] == [5, 0]
        assert await anext(numbers.items(1)) == (1, (1,))
        numbers.sync.finish()
        assert len(await numbers.pop_many(1000)) == 297
        with pytest.raises(libstage.Finished):
            await numbers.pop_many(1000)

    run(main())


def test_waiting_for_a_server_and_a_map(tmp_path):
    async def main():
        with pytest.raises(libstage.Timeout):
            await aio.open(tmp_path / "s", wait=True, timeout=0.02)
        opening = asyncio.create_task(aio.open(tmp_path / "s", wait=True))
        async with await aio.open(tmp_path / "s", listen=True) as host, await opening as client:
            late, never = (asyncio.create_task(client.map(n, wait=True)) for n in ("late", "never"))
            while len(host.sync.waits()) < 2:
                await asyncio.sleep(0)
            await host.map("late", ["int8"])
            assert (await late).sync.dtypes == ("int8",)
        with pytest.raises(libstage.Closed):
            await never

    run(main())


def test_waiting_for_pool_memory():
    async def main():
        async with await aio.open(pool_limit=8 << 20) as session:
            handle, value = await session.map("m", ["uint8"]), np.ones(6 << 20, "uint8")
            await handle.put(0, value)
            with pytest.raises(libstage.Timeout):
                await session.empty(value.size, "uint8", wait=True, timeout=0.01)
            second = asyncio.create_task(handle.put(1, value, wait=True))
            await handle.get(0)
            await handle.pop(0)
            assert await second == 1

    run(main())


def test_the_calls_that_never_park(numbers):
    async def main():
        session = aio.Session(numbers.sync.session)
        await numbers.put_many([(0, 0), (1, 1), (2, 2)])
        with await numbers.lease():
            pass
        assert (await numbers.contains(1), await numbers.contains(0)) == (True, False)
        with pytest.raises(libstage.LeaseEnded):
            async with await numbers.lease():
                await numbers.clear()
        await numbers.finish()
        assert (await numbers.size(), (await numbers.stats())["finished"]) == (0, True)
        assert [each["name"] for each in await session.maps()] == ["numbers"]
        with pytest.raises(ZeroDivisionError):
            async with await session.map("numbers", watched=True):
                await numbers.reset()
                raise ZeroDivisionError
        with pytest.raises(libstage.WriterDied):
            await numbers.popitem()

    run(main())


def test_puts_keep_their_order_while_one_awaits_a_buffer_or_a_ring(numbers):
    async def main():
        values = [np.full(1 if n % 7 else 100 * n + 100, n) for n in range(300)]
        assert await asyncio.gather(*(numbers.put(None, v) for v in values)) == list(range(300))
        for key, (value,) in await numbers.pop_many(range(300)):
            assert np.array_equal(value, values[key])

    run(main())


def test_a_cancelled_put_is_withdrawn(session):
    one = aio.Map(session.map("one", ["int64"], capacity=1))

    async def main():
        await one.put(0, 0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(one.put(1, 1), 0.01)

    run(main())
    assert one.sync.stats()["parked_puts"] == 0


@pytest.mark.parametrize("on_thread", [False, True])
@pytest.mark.parametrize("closing", ["handle", "session"])
def test_a_close_ends_the_awaits(numbers, closing, on_thread):
    close = (numbers.sync if closing == "handle" else numbers.sync.session).close
    thread = threading.Thread(target=close)

    async def main():
        task = asyncio.create_task(numbers.popitem())
        await parked(numbers, 1)
        thread.start() if on_thread else close()
        with pytest.raises(libstage.Closed):
            await task

    run(main())
    if on_thread:
        thread.join()


def test_a_request_does_not_pass_to_the_next_handle(numbers):
    async def main():
        task = asyncio.create_task(numbers.put(1, 1))
        await asyncio.sleep(0)
        numbers.sync.close()
        other = numbers.sync.session.map("other", ["int64"])
        assert (await task, other.size()) == (1, 0)

    run(main())


def test_the_end_of_the_server_ends_the_awaits(session):
    async def main(remote):
        task = asyncio.create_task(remote.get(0))
        await parked(remote, 1)
        session.close()
        with pytest.raises(libstage.Disconnected):
            await task

    with libstage.open(session.endpoint) as client:
        run(main(aio.Map(client.map("m", ["int8"]))))


def test_loops_leave_no_descriptor_behind(numbers):
    async def wait_and_give_up():
        """The session keeps one spare ring, which gets its descriptor at its first real wait."""
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(numbers.get(0), 0.001)
        task = asyncio.create_task(numbers.get(0))
        await parked(numbers, 1)
        await asyncio.sleep(0)
        await numbers.put(0, 0)
        await task
        await numbers.pop(0)

    def one_loop():
        run(wait_and_give_up())

    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    one_loop()
    before = descriptors()
    for _ in range(20):
        one_loop()
    until(lambda: descriptors() <= before)


def test_the_example():
    command = [sys.executable, SOURCE / "tools/examples/join_service.py", "--requests", "300"]
    total = sum(n * (n % 7) for n in range(300))
    output = subprocess.check_output(command, text=True, timeout=60)
    assert output == f"joined 300 requests, whose scores add up to {total}\n"


def test_a_read_that_a_closed_loop_leaves_behind_takes_nothing(numbers):
    loop = asyncio.new_event_loop()
    task = loop.create_task(numbers.popitem())
    loop.run_until_complete(parked(numbers, 1))
    loop.close()
    numbers.sync.put(1, 1)
    assert numbers.sync.popitem(timeout=60)[0] == 1 and not task.done()
    del task
    gc.collect()


def test_a_loop_works_on_after_ctrl_c_inside_its_driver(numbers, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(numbers.put(0, 0))
        task = loop.create_task(numbers.pop(1))
        with monkeypatch.context() as patch:
            for step in ("_pump", "_leave_loop"):
                patch.setattr(f"libstage._driver.LoopDriver.{step}", interrupted)
            for _ in range(2):
                with pytest.raises(KeyboardInterrupt):
                    loop.run_until_complete(asyncio.wait([task]))
                task.cancel()
        assert isinstance(task.exception(), KeyboardInterrupt)
        loop.run_until_complete(asyncio.sleep(0))
        assert loop.run_until_complete(asyncio.wait_for(numbers.pop(0), 60))[0] == 0


@pytest.mark.parametrize("ring", ["missing", "full"])
def test_a_batch_that_needs_a_ring_gets_its_buffer_too(session, ring):
    rows = np.ones((4, 1 << 17), "int64")

    async def main(m):
        reads = [asyncio.create_task(m.get(9)) for _ in range(_core.SMALL_RING * (ring == "full"))]
        await parked(m, len(reads))
        await m.put_batch(range(4), [rows])

    with libstage.open(session.endpoint) as client:
        m = client.map("m", ["int64"])
        _spare = client._connection().context.ring(0, 0)
        run(main(aio.Map(m)))
        assert (m.pop_batch(4)[1][0] == rows).all()
