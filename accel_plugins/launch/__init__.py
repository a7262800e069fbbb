"""Starts ranks and calls functions on them, for the commands that need a job. Importing it loads no torch."""

from accel_plugins.launch.ranks import RankFailure, Ranks, run_on_ranks, values
from accel_plugins.launch.reply import Reply
from accel_plugins.launch.resolve import resolve_target
from accel_plugins.launch.target import Target
from accel_plugins.launch.worker import Rank

__all__ = ["Rank", "RankFailure", "Ranks", "Reply", "Target", "resolve_target", "run_on_ranks", "values"]
