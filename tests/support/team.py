"""A server with an operator on its socket, and identities that come by TCP."""

import contextlib

import deviced


class Team:
    def __init__(self, stack, address):
        self._stack = stack
        self.operator = stack.enter_context(deviced.connect(address))
        self.tcp_address = self.operator.server_info().addresses[1]
        self.tokens = {}

    def member(self, name, role="run", **quotas):
        """Makes the identity if need be, and returns a new client of it."""
        if name not in self.tokens:
            self.tokens[name] = self.operator.tokens.create(name, role, **quotas)
        client = deviced.connect(self.tcp_address, token=self.tokens[name], name=f"{name}'s")
        return self._stack.enter_context(client)

    def executor_of(self, name, **quotas):
        return self.member(name, **quotas).get_or_create_executor("cpu:0")


@contextlib.contextmanager
def team_server(folder, **flags):
    listen = [f"unix:{folder}/s", "127.0.0.1:0"]
    with deviced.local_server(listen=listen, **flags) as address, contextlib.ExitStack() as stack:
        yield Team(stack, address)
