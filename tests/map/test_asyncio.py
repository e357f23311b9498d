"""What is particular to the asyncio driver and to the `async` forms."""

import asyncio
import contextvars
import gc
import os
import threading
import time

import pytest
from support import PATIENCE, new_loop, our_threads, run_python

from timeoutmap import Closed, InvalidCall, Joined, TimeOut, TimeoutMap


@pytest.fixture(params=["asyncio", "uvloop"])
def kind(request):
    return request.param


@pytest.fixture
def run(kind, caplog):
    """Runs a coroutine function, which must leave no task behind and make asyncio log nothing."""

    async def checked(main):
        async with asyncio.timeout(PATIENCE):
            result = await main()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    def run(main):
        with asyncio.Runner(loop_factory=lambda: new_loop(kind)) as runner:
            return runner.run(checked(main))

    yield run
    gc.collect()
    assert [each for each in caplog.get_records("call") if each.name == "asyncio"] == []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_it_polls_and_calls_back_on_the_loop_without_a_thread(run):
    async def main():
        before, heard = our_threads(), []

        async def gone(event):
            await asyncio.sleep(0)
            heard.append((event, threading.current_thread()))

        async with TimeoutMap(0.02, driver="asyncio", on_timeout=gone) as m:
            async with m.events() as stream:
                await asyncio.to_thread(m.insert_or_update, "a")
                assert [await anext(stream), await anext(stream)] == [Joined("a"), TimeOut("a")]
            assert our_threads() <= before
        assert heard == [(TimeOut("a"), threading.main_thread())]

    run(main)


@pytest.mark.parametrize("driver", ["thread", "manual"])
def test_the_async_forms_work_under_the_other_drivers(run, driver):
    async def main():
        heard, before = [], our_threads()
        async with TimeoutMap(1000, driver=driver) as m:
            m.subscribe(heard.append)
            stream = m.events()
            m.insert_or_update("a")
            await m.aflush()
            assert heard == [Joined("a")]
        assert [event async for event in stream] == heard
        assert our_threads() <= before

    run(main)


def test_blocking_calls_on_the_loop_name_their_async_forms(run):
    async def main():
        m = TimeoutMap(10, driver="asyncio")
        for call, name in (m.flush, "aflush"), (m.__enter__, "async with"):
            with pytest.raises(InvalidCall, match=name):
                call()
        with pytest.raises(InvalidCall, match="async for"):
            next(m.events())
        m.close()

    run(main)


def test_a_write_needs_a_loop_and_the_map_closes_with_it(run):
    m = TimeoutMap(1000, driver="asyncio")
    stream = m.events()
    with pytest.raises(InvalidCall, match="running event loop"):
        m.insert_or_update("a")

    async def main():
        m.insert_or_update("a")

    run(main)
    with pytest.raises(Closed):
        m.insert_or_update("a")
    m.close()
    assert (list(m), list(stream)) == (["a"], [Joined("a")])


def test_a_blocked_loop_times_no_one_out(run):
    async def main():
        async with TimeoutMap(0.3, driver="asyncio") as m:
            m.insert_or_update_many(["healthy", "dead"])
            time.sleep(0.5)
            assert len(m) == 2
            await until(lambda: m.touch("healthy") and "dead" not in m)
            assert (m.stats().timeouts, m.stats().stalls > 0) == (1, True)

    run(main)


def test_a_slow_or_failing_coroutine_holds_up_only_its_key(run, manual_clock):
    async def main():
        release, log, errors = asyncio.Event(), [], []

        async def handle(event):
            if event == Joined("slow"):
                await release.wait()
            elif event == Joined("bad"):
                raise asyncio.CancelledError
            log.append(event)

        async def on_error(error, event):
            errors.append(event)

        async with TimeoutMap(10, driver="asyncio", clock=manual_clock, on_error=on_error) as m:
            m.subscribe(handle)
            m.insert_or_update_many(["slow", "bad"])
            manual_clock.advance(10)
            await until(lambda: log)
            release.set()
        assert (log, errors) == ([TimeOut("bad"), Joined("slow"), TimeOut("slow")], [Joined("bad")])

    run(main)


def test_a_mass_expiry_starts_a_bounded_number_of_tasks(run, manual_clock):
    async def main():
        release, waiting = asyncio.Event(), []

        async def handle(event):
            waiting.append(event)
            await release.wait()

        async with TimeoutMap(10, driver="asyncio", clock=manual_clock, on_timeout=handle) as m:
            m.insert_or_update_many(range(5000))
            manual_clock.advance(10)
            await until(lambda: len(waiting) >= 1000)
            for _ in range(20):
                await asyncio.sleep(0)
            assert (len(waiting), len(asyncio.all_tasks())) == (1000, 1001)
            release.set()
        assert len(waiting) == 5000

    run(main)


def test_a_mass_expiry_yields_to_the_loop(run):
    async def main():
        gone, counts = [], set()
        async with TimeoutMap(0.05, driver="asyncio", pauses="count", on_timeout=gone.append) as m:
            m.insert_or_update_many(range(100_000))
            while len(gone) < 100_000:
                counts.add(len(gone))
                await asyncio.sleep(0)
        assert len(counts) > 5

    run(main)


def test_a_callback_can_close_the_map_but_not_flush_it(run, manual_clock):
    async def main():
        later = []

        async def handle(event):
            with pytest.raises(InvalidCall, match="wait for itself"):
                await m.aflush()
            await asyncio.gather(m.aclose())
            m.insert_or_update("ignored")
            later.append(asyncio.create_task(m.aflush()))

        m = TimeoutMap(10, driver="asyncio", clock=manual_clock, on_timeout=handle)
        m.insert_or_update("a")
        manual_clock.advance(10)
        await m.aflush()
        await later[0]
        assert (len(m), m.stats().callback_errors) == (0, 0)

    run(main)


def test_cancelled_waits_and_workers_leave_the_map_working(run):
    async def main():
        heard = []

        async def handle(event):
            heard.append(event.key)
            if event.key == "stuck":
                await asyncio.Event().wait()

        async with TimeoutMap(1000, driver="asyncio") as m:
            m.subscribe(handle)
            m.insert_or_update("stuck")
            stream = m.events()
            tasks = [asyncio.create_task(m.aflush()), asyncio.ensure_future(anext(stream))]
            await until(lambda: heard)
            m.insert_or_update("next")
            await asyncio.sleep(0)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.wait(tasks)
        assert heard == ["stuck", "next"]

    run(main)


def test_a_callback_sees_no_writers_context(run):
    request = contextvars.ContextVar("request", default=None)

    async def main():
        seen = []
        async with TimeoutMap(1000, driver="asyncio") as m:
            m.subscribe(lambda event: seen.append(request.get()))
            request.set("a request")
            m.insert_or_update("a")
        assert seen == [None]

    run(main)


@pytest.mark.parametrize("how", ["runner.run(main()); runner.close()", "bare()"])
def test_a_loop_that_ends_amid_callbacks_prints_nothing(kind, how):
    program = f"""
        import asyncio, {kind} as kind
        from timeoutmap import TimeoutMap
        m = TimeoutMap(1000, driver="asyncio")
        async def main():
            m.subscribe(lambda event: asyncio.sleep(1000))
            m.insert_or_update_many(range(3000))
            await asyncio.sleep(0.01)
        def bare():
            loop = kind.new_event_loop()
            loop.run_until_complete(main())
            m.close()
            loop.close()
        runner = asyncio.Runner(loop_factory=kind.new_event_loop)
        {how}
        m.close()
        print(m.stats().backlog)
    """
    assert run_python(program, env={**os.environ, "PYTHONWARNINGS": "error"}) == ["0"]
