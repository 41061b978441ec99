"""A TCP proxy in front of a test's own PostgreSQL, which can lose a commit's answer or hold a commit back."""

import socket
import threading
from contextlib import suppress

from support.servers import free_port

_COMMIT = b"COMMIT\0"


class LedgerProxy:
    def __init__(self, url):
        self.target = int(url.rpartition(":")[2].partition("/")[0])
        self.listener = socket.create_server(("127.0.0.1", port := free_port()))
        self.url = url.replace(f":{self.target}/", f":{port}/") + "?sslmode=disable"
        self.lose_answers = 0
        """So many further commits reach the server, and their connections are cut before the answer."""
        self.lost = 0
        self.hold_commits = False
        """While set, commits wait here, so their transactions stay open and their clients hear nothing."""
        self.held = threading.Event()
        self._released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def release(self):
        self.hold_commits = False
        self._released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self.target))
                doomed, parked = threading.Event(), threading.Event()
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pump in (self._questions, self._answers):
                    threading.Thread(target=pump, args=(client, server, doomed, parked), daemon=True).start()

    def _questions(self, client, server, doomed, parked):
        with suppress(OSError):
            while data := client.recv(65536):
                if data.endswith(_COMMIT) and self.hold_commits:
                    parked.set()
                    self.held.set()
                    self._released.wait()
                elif data.endswith(_COMMIT) and self.lose_answers > 0:
                    self.lose_answers -= 1
                    doomed.set()
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _answers(self, client, server, doomed, parked):
        with suppress(OSError):
            while (data := server.recv(65536)) and not doomed.is_set():
                if parked.is_set():
                    self._released.wait()
                client.sendall(data)
        self.lost += doomed.is_set()
        if parked.is_set():
            self._released.wait()
        with client, server, suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
