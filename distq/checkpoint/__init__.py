"""The stored format: shards, the config, the card, and what loaders require of them."""
