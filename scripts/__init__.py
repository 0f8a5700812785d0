"""The verbs of the `tnl` command."""
