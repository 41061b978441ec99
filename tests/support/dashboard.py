"""A dashboard process, and asking it as a program or as one of its own forms would."""

import re
from urllib.parse import urlencode

from operating.web import ask
from support.servers import wait_for


class Dashboard:
    def __init__(self, desk, *flags):
        self.process = desk.start("dashboard", "--port", 0, *flags)

        def address():
            assert self.process.popen.poll() is None, self.process.err
            return re.search(r"http://127.0.0.1:(\d+)", self.process.paths[0].read_text())

        wait_for(address, "the dashboard's address")
        self.url, self.port = address()[0], int(address()[1])

    def get(self, path, **headers):
        return ask(self.port, path, **headers)

    def page(self, path, **headers):
        """A page's text, once it has been read."""
        texts = []
        wait_for(lambda: texts.append(self.get(path, **headers).text) or "aria-busy" not in texts[-1], path)
        return texts[-1]

    def token(self, run):
        return re.search(r'name="token" value="(.+?)"', self.page(f"/runs/{run}/"))[1]

    def post(self, path, fields, **headers):
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Origin": self.url} | headers
        given = {name: value for name, value in headers.items() if value is not None}
        return ask(self.port, path, "POST", body=urlencode(fields), **given)
