"""The small replies of the routes that take no batch."""

from typing import Literal

from embedgauge.wire.reply import Reply
from embedgauge.wire.verdict import BaselineInfo


class BaselineList(Reply):
    baselines: list[BaselineInfo]


class Health(Reply):
    status: Literal["ok"] = "ok"
