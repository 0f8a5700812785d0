"""Tests for those who extend tnl to run on their own code. They need pytest."""

import pytest

pytest.register_assert_rewrite("tnl.testing.mixers", "tnl.testing.feed_forwards")
