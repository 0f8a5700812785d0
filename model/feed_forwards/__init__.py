"""The feed-forward layers. Each is one file, whose name is the one that `model.feed_forward` takes."""
