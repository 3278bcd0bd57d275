"""Fits a line by data-parallel descent, through a kill: `wireup run -n 4 --restart 1 -- python elastic.py`.

The survivors train on, take the replacement back, and hand it the weights.
"""

import os
import signal
import time
from array import array

import wireup_group

STEPS = 300


def train(group: wireup_group.Group, state: "array[float]") -> "array[float]":
    """The slope and the offset after one more step, and the number of that step."""
    slope, offset, step = state
    if (group.generation, group.rank, step) == (0, 1, 20) and group.size > 2:
        os.kill(os.getpid(), signal.SIGKILL)
    x = group.rank % 2 * 2 - 1
    error = slope * x + offset - (3 * x + 2)
    time.sleep(0.01)
    group.allreduce(gradient := array("d", [error * x, error]), "average")
    return array("d", [slope - 0.1 * gradient[0], offset - 0.1 * gradient[1], step + 1])


group = wireup_group.join(policy="recover")
state, is_new = array("d", [0, 0, 0]), True
while state[2] < STEPS:
    try:
        following = state[:]
        if is_new:  # Newcomers get the highest ranks, so rank 0 has the weights.
            group.broadcast(following, 0)
        following, ok = train(group, following), True
    except wireup_group.Error:
        ok = False
    # A step counts only if it has succeeded everywhere, so all survivors keep the same weights.
    if is_new := not group.agree(ok and not group.waiting):
        group = group.grow()
    else:
        state = following
os.write(1, f"rank {group.rank} of {group.size}: y = {state[0]:.2f} x + {state[1]:.2f}\n".encode())
group.close()
