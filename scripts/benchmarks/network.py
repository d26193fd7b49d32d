"""Several hosts on one Linux machine, joined by a switch that delays packets and can cut any link. It needs root.

Each host has its own network, host name and /tmp. The namespaces have no names and end with this process, and the
machine's own interfaces and routes are left alone. Run as a script, this file holds one host's namespaces open.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWNET = 0x00020000, 0x04000000, 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# The switch is written in Python, so packets are as large as they can be.
_PACKET_BYTES = 65_000
_SOURCE, _DESTINATION = slice(12, 16), slice(16, 20)
_SECONDS_BETWEEN_LOOKS = 0.1


class Host:
    """One host, whose `wire` carries its IP packets."""

    def __init__(self, name: str, address: str) -> None:
        self.name, self.address, self.packed_address = name, address, socket.inet_aton(address)
        self._processes: list[subprocess.Popen[Any]] = []
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._holder = subprocess.Popen([sys.executable, "-I", __file__, name, address], stdin=theirs)
        if not (received := socket.recv_fds(self._channel, 1, 1)[1]):
            raise SystemExit("this suite needs root, iproute2 and /dev/net/tun, to make network namespaces")
        self.wire = received[0]
        self.folder = Path(f"/proc/{self._holder.pid}/root/tmp")
        """The host's /tmp, as seen from outside."""

    def start(self, *command: object, **options: Any) -> subprocess.Popen[Any]:
        """Starts a program in the host's /tmp."""
        entering = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts", "--wdns=/tmp"]
        ending_with_us = ["setpriv", "--pdeathsig=KILL"]
        self._processes.append(subprocess.Popen([*ending_with_us, *entering, *map(str, command)], **options))
        return self._processes[-1]

    def kill_programs(self) -> None:
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()

    def close(self) -> None:
        self.kill_programs()
        os.close(self.wire)
        self._channel.close()
        self._holder.wait()


class Network(contextlib.ExitStack):
    """Hosts with these names, between which a packet takes `delay` seconds."""

    def __init__(self, names: list[str], delay: float) -> None:
        super().__init__()
        self.delay, self._cuts, self._is_open = delay, frozenset[tuple[bytes, bytes]](), True
        self.hosts = {name: Host(name, f"10.77.0.{number}") for number, name in enumerate(names, 1)}
        for host in self.hosts.values():
            self.callback(host.close)
        switch = threading.Thread(target=self._forward, daemon=True)
        switch.start()
        self.callback(switch.join)
        self.callback(setattr, self, "_is_open", False)

    def cut(self, name: str, *others: str) -> None:
        """Drops all packets between one host and the `others`, or all hosts. Neither side is told."""
        one = self.hosts[name].packed_address
        ends = [self.hosts[other].packed_address for other in others or self.hosts]
        self._cuts |= {pair for end in ends for pair in ((one, end), (end, one))}

    def restore(self) -> None:
        self._cuts = frozenset()

    def _forward(self) -> None:
        wires = {host.packed_address: host.wire for host in self.hosts.values()}
        under_way = collections.deque[tuple[float, bytes]]()
        while self._is_open:
            pause = max(under_way[0][0] - time.monotonic(), 0) if under_way else _SECONDS_BETWEEN_LOOKS
            for wire in select.select(list(wires.values()), [], [], pause)[0]:
                packet = os.read(wire, _PACKET_BYTES)
                if packet[_DESTINATION] in wires and (packet[_SOURCE], packet[_DESTINATION]) not in self._cuts:
                    under_way.append((time.monotonic() + self.delay, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                packet = under_way.popleft()[1]
                os.write(wires[packet[_DESTINATION]], packet)


def _hold_namespaces(name: str, address: str) -> None:
    """Enters new namespaces, sends their wire through standard input, a socket, and waits for that to close."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWUTS | _CLONE_NEWNET):
        sys.exit(f"unshare: {os.strerror(ctypes.get_errno())}")
    socket.sethostname(name)
    wire = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(wire, _TUNSETIFF, struct.pack("16sH22x", b"wire", _IFF_TUN | _IFF_NO_PI))
    for command in (
        "mount --make-rprivate /",
        "mount -t tmpfs tmpfs /tmp",
        "ip link set lo up",
        f"ip address add {address}/24 dev wire",
        f"ip link set wire mtu {_PACKET_BYTES} txqueuelen 10000 up",
    ):
        subprocess.run(command.split(), check=True)
    channel = socket.socket(fileno=sys.stdin.fileno())
    socket.send_fds(channel, [b"w"], [wire])
    channel.recv(1)


if __name__ == "__main__":
    _hold_namespaces(*sys.argv[1:])
