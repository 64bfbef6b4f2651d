"""A simulated process: one agent, whose journal can fail and which can be killed."""

from support import take_apart


class Killed(Exception):
    """Whatever a dead process tries to do raises this, until its tasks have unwound."""


class Process:
    """`watcher` is as for `take_apart`."""

    def __init__(self, agent, watcher):
        self.agent, self.is_alive = agent, True
        self.insides = take_apart(agent, watcher, self.require_alive)

    def require_alive(self):
        if not self.is_alive:
            raise Killed

    def kill(self):
        self.is_alive = False
        self.insides.drop_lock()

    def close(self):
        self.kill()
        self.insides.close()
