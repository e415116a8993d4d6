"""A loopback proxy that puts about a millisecond on each round trip."""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator


def _pump(source: socket.socket, sink: socket.socket, delay: float) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError), sink:
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
            sink.sendall(data)


def _serve(listener: socket.socket, port: int) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in ((client, server, 0.0009), (server, client, 0)):
            threading.Thread(target=_pump, args=ends, daemon=True).start()


@contextlib.contextmanager
def delayed(port: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = multiprocessing.Process(target=_serve, args=(listener, port), daemon=True)
        proxy.start()
        try:
            yield listener.getsockname()[1]
        finally:
            proxy.kill()
