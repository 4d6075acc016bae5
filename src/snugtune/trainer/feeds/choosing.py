"""From an objective to its feed."""

from snugtune.trainer.feeds.feed import Feed
from snugtune.trainer.feeds.preferences import PreferenceFeed
from snugtune.trainer.feeds.rollouts import RolloutFeed

FEEDS: dict[str, type[Feed]] = {
    "sft": Feed,
    "dpo": PreferenceFeed,
    "kto": PreferenceFeed,
    "grpo": RolloutFeed,
}
