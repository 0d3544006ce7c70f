"""Arrow Flight over TCP. It moves data and runs no op: its round trip is an empty action."""

import multiprocessing

import numpy as np
import pyarrow as pa
from course import ONES, free_port, run
from pyarrow import flight

ROWS_PER_BATCH = 1 << 18
DOUBLED = ONES + ONES


class Server(flight.FlightServerBase):
    def do_action(self, context, action):
        return []

    def do_put(self, context, descriptor, reader, writer):
        self.held = reader.read_all()

    def do_get(self, context, ticket):
        return flight.RecordBatchStream(self.held)


def serve(location):
    Server(location).serve()


class Contestant:
    def __init__(self, location):
        self.client = flight.connect(location)
        self.client.wait_for_available(30)

    def round_trip(self):
        assert list(self.client.do_action("nothing")) == []
        return DOUBLED

    def upload(self, array):
        table = pa.table({"values": array})
        writer, _ = self.client.do_put(flight.FlightDescriptor.for_path("held"), table.schema)
        with writer:
            writer.write_table(table, max_chunksize=ROWS_PER_BATCH)

    def download(self):
        return np.asarray(self.client.do_get(flight.Ticket("held")).read_all()["values"])


if __name__ == "__main__":
    location = f"grpc://127.0.0.1:{free_port()}"
    server = multiprocessing.get_context("spawn").Process(
        target=serve, args=[location], daemon=True
    )
    server.start()
    run(Contestant(location))
    server.kill()
