"""Messages and collectives among the processes of a job, under any launcher.

    with wireup_group.join() as group:
        group.allreduce(gradients)

PyTorch needs no import of this package: see `wireup_group.pytorch`.
"""

from ._agent import Agent, AgentSettings, Block, Notification, Prepared, Remote, Transfer
from ._errors import Error, Timeout
from ._group import Group
from ._join import join, post_join
from ._native import Envelope, Message, Region, RemoteRegion, __version__
from ._request import Request
from ._types import Array, Event, Member, Reduction, Settings

__all__ = [
    "Agent",
    "AgentSettings",
    "Array",
    "Block",
    "Envelope",
    "Error",
    "Event",
    "Group",
    "Member",
    "Message",
    "Notification",
    "Prepared",
    "Reduction",
    "Region",
    "Remote",
    "RemoteRegion",
    "Request",
    "Settings",
    "Timeout",
    "Transfer",
    "__version__",
    "join",
    "post_join",
]
