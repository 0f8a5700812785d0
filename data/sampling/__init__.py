"""Decides the order in which training reads stored tokens. A batch is a function of its position alone."""
