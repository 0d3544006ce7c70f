"""A TCP relay on loopback, whose connections a test can cut or stall."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, address, *, is_narrow=False):
        """Little fits in a narrow one's connections, where loopback would hold megabytes."""
        host, _, port = address.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        if is_narrow:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        self._pairs = set()
        self._flows = threading.Event()
        self._flows.set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_open = True
        self.swallows = set()  # Of "up" and "down": bytes that go that way vanish.
        self.bytes_until_cut = None
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self, *, server_knows=True):
        self.cuts += 1
        for pair in list(self._pairs):
            if not server_knows:
                self._pairs.discard(pair)
            for each in pair if server_knows else pair[:1]:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        self.swallows.clear()

    @contextlib.contextmanager
    def stalled(self):
        """Nothing is read meanwhile, so what is sent piles up in its sender."""
        self._flows.clear()
        try:
            yield
        finally:
            self._flows.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError):
            if self.is_open:
                with socket.create_connection(self._target) as server:
                    self._pairs.add(pair := (client, server))
                    up = threading.Thread(target=self._pump, args=[pair, "up"], daemon=True)
                    up.start()
                    self._pump(pair, "down")
                    up.join()
                    self._pairs.discard(pair)

    def _pump(self, pair, way):
        source, sink = pair if way == "up" else pair[::-1]
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._flows.wait()
                if (left := self.bytes_until_cut) is not None:
                    self.bytes_until_cut = left - len(data) if left > len(data) else None
                    if left <= len(data):
                        sink.sendall(data[:left])
                        self.cut()
                if way not in self.swallows and pair in self._pairs:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            if pair in self._pairs:
                sink.shutdown(socket.SHUT_RDWR)
