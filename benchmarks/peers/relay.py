"""Relays loopback ports to sshd with a delay, as the lab's kernel cannot slow a link. It ends when its input does.

Usage: relay.py ROUND_TRIP_SECONDS FIRST_PORT ADDRESS...
"""

import asyncio
import contextlib
import functools
import sys


async def forward(reader, writer, delay):
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            loop.call_later(delay, lambda data=data: writer.is_closing() or writer.write(data))
    loop.call_later(delay, writer.close)


async def relay(address, delay, reader, writer):
    # TCP's own handshake is a round trip too.
    await asyncio.sleep(2 * delay)
    far_reader, far_writer = await asyncio.open_connection(address, 22)
    await asyncio.gather(forward(reader, far_writer, delay), forward(far_reader, writer, delay))


async def main(round_trip, first_port, *addresses):
    for port, address in enumerate(addresses, int(first_port)):
        await asyncio.start_server(functools.partial(relay, address, float(round_trip) / 2), "127.0.0.1", port)
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
