import pytest

from tnl.testing.feed_forwards import FeedForwardTests


@pytest.mark.slow
class TestSigmoidExperts(FeedForwardTests):
    overrides = ["model.experts=4", "model.short_conv=2", "model.routed_scale=2.5", "model.norm=rms"]


@pytest.mark.slow
class TestSoftmaxExperts(FeedForwardTests):
    overrides = ["model.experts=4", "model.router=softmax", "model.glu_activation=silu"]
