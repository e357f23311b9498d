"""The other processes of the benchmarks. Each is a generator, which its parent steps through."""

import contextlib
import multiprocessing
import random
import time

import by_hand
import redis

from timeoutmap import Presence

TTL = 600
CHANGES = 150


def _serve(pipe, work, args):
    with contextlib.closing(work(*args)) as steps:
        while True:
            pipe.send(next(steps))
            if not pipe.recv():
                return


@contextlib.contextmanager
def in_processes(work, shares):
    """Run `work(*share)` for each share up to its first `yield`, in a process of its own.

    The result is a function that takes them all, at the same time, to their next `yield`.
    """
    spawn, pipes, processes = multiprocessing.get_context("spawn"), [], []

    def step():
        for pipe in pipes:
            pipe.send(True)
        return [pipe.recv() for pipe in pipes]

    try:
        for share in shares:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(theirs, work, share))
            with theirs:
                process.start()
            pipes.append(ours)
            processes.append(process)
        for pipe in pipes:
            pipe.recv()
        yield step
        for pipe in pipes:
            pipe.send(False)
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def heartbeats(url, users):
    """Put each user in five rooms. A step is one heartbeat each, so none can be merged."""
    with Presence(TTL, away_after=None, store=url) as chat:
        for number, user in enumerate(users):
            for room in range(5):
                chat.join(number // 10 * 5 + room, user, device="phone")
        while True:
            chat.flush()
            yield
            for user in users:
                chat.heartbeat(user, device="phone")


def zadds(url, users):
    with redis.Redis.from_url(url) as client, client.pipeline(transaction=False) as pipeline:
        while True:
            for count, user in enumerate(users, 1):
                pipeline.zadd("deadlines", {f"{user}:phone": time.time() + TTL})
                if count % 500 == 0:
                    pipeline.execute()
            pipeline.execute()
            yield


def _change(users, set_info):
    """Change some users, 40 a second and out of step with any poll. The info is the time."""
    dice = random.Random(1)
    for user in users[:CHANGES]:
        time.sleep(dice.uniform(0, 0.05))
        set_info(user, time.time())


def changes(url, users):
    with Presence(TTL, store=url) as chat:
        yield
        _change(users, chat.set_info)
        chat.flush()
        yield


def changes_by_hand(url, users):
    with contextlib.closing(by_hand.Redis(url)) as store:
        yield
        _change(users, store.publish)
        yield
