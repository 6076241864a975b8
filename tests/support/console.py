"""A terminal that a person types into: a tmux of the test's own, read as they would see it."""

import os

from support.site import until


class Console:
    def __init__(self, site):
        self.site, self.tmux = site, ["tmux", "-S", site.root / f"t{os.urandom(2).hex()}", "-f", "/dev/null"]
        shell = "env -u TMUX PS1='here$ ' bash --norc"
        site.call(*self.tmux, "new-session", "-d", "-x", "200", "-y", "50", shell, env={"SHELL": "/bin/bash"})
        site.consoles.append(self)
        self.sees("here$")

    def type(self, line):
        self.site.call(*self.tmux, "send-keys", "-l", line, ";", "send-keys", "Enter")

    def press(self, *keys):
        self.site.call(*self.tmux, "send-keys", *keys)

    def screen(self):
        return self.site.call(*self.tmux, "capture-pane", "-pJ").stdout

    def sees(self, text):
        try:
            until(lambda: text in self.screen(), repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.screen()}") from None

    def close(self):
        self.site.call(*self.tmux, "kill-server", code=None)
