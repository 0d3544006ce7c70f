"""A Ray actor on the same host. Large arrays go through Ray's shared-memory object store."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from course import ONES, run


@ray.remote
class Device:
    def __init__(self):
        self.total = ONES

    def add(self):
        self.total = self.total + ONES

    def finish(self):
        total, self.total = self.total, ONES
        return total

    def double(self):
        return ONES + ONES

    def put(self, array):
        self.held = array

    def get(self):
        return self.held


class Contestant:
    def __init__(self):
        self.actor = Device.remote()

    def queued(self, count):
        for _ in range(count):
            self.actor.add.remote()
        return ray.get(self.actor.finish.remote())

    def round_trip(self):
        return ray.get(self.actor.double.remote())

    def upload(self, array):
        ray.get(self.actor.put.remote(array))

    def download(self):
        return ray.get(self.actor.get.remote())


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    run(Contestant())
    ray.shutdown()
