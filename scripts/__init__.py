"""The subcommands, or verbs, of `tnl`. Each reads its options, calls the library and prints the outcome.

It imports the library only once its options are read, so that help and refusals need not wait for PyTorch.
"""
