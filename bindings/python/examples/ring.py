"""Passes a message round a ring, and sums a vector: `wireup run -n 4 -- python ring.py`."""

from array import array

import wireup_group

with wireup_group.join() as group:
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    group.send(f"hello from rank {group.rank}".encode(), after)
    greeting = bytes(group.recv(before)).decode()

    values = array("f", [group.rank] * 1000)
    group.allreduce(values)
    assert values[-1] == sum(range(group.size))
    print(f"rank {group.rank} got {greeting!r} and the sum {values[-1]:g}")
