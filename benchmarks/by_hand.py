"""Presence as people make it by hand: a row for each user, and pub/sub to spread news."""

import json

import redis
import redis.asyncio


class Redis:
    reading, spreading = "HGETALL", "pub/sub"

    def __init__(self, url):
        self._url, self._client = url, redis.Redis.from_url(url, decode_responses=True)
        self.close = self._client.close

    def save(self, rows):
        self._client.hset("people", mapping=dict(rows))

    def rows(self):
        return self._client.hgetall("people").items()

    def publish(self, *change):
        self._client.publish("changes", json.dumps(change))

    async def listen(self, hear, ready):
        async with redis.asyncio.Redis.from_url(self._url) as client, client.pubsub() as channel:
            await channel.subscribe("changes")
            async for message in channel.listen():
                if message["type"] == "message":
                    hear(*json.loads(message["data"]))
                else:
                    ready.set()
