"""TensorFlow's remote eager execution, on a worker in a process of its own."""

import multiprocessing

import tensorflow as tf
from course import ONES, free_port, run

REMOTE = "/job:worker/replica:0/task:0/device:CPU:0"


def serve(cluster):
    tf.distribute.Server(cluster, job_name="worker", task_index=0).join()


class Contestant:
    def __init__(self):
        self.ones = self.place(ONES)

    def place(self, array):
        with tf.device("/job:localhost/device:CPU:0"):
            local = tf.convert_to_tensor(array)
        with tf.device(REMOTE):
            return tf.identity(local)

    def queued(self, count):
        total = self.ones
        with tf.device(REMOTE):
            for _ in range(count):
                total = tf.add(total, self.ones)
        return total.numpy()

    def round_trip(self):
        with tf.device(REMOTE):
            return tf.add(self.ones, self.ones).numpy()

    def upload(self, array):
        self.held = self.place(array)
        with tf.device(REMOTE):
            self.held[0].numpy()

    def download(self):
        with tf.device(REMOTE):  # A tensor keeps what it has fetched, so this takes a new one.
            return tf.identity(self.held).numpy()


if __name__ == "__main__":
    cluster = {"worker": [f"127.0.0.1:{free_port()}"]}
    worker = multiprocessing.get_context("spawn").Process(target=serve, args=[cluster], daemon=True)
    worker.start()
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
    run(Contestant())
    worker.kill()
