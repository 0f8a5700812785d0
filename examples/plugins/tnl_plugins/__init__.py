"""Examples of plug-ins for tnl. Each is one file, which a config names as in `tnl_plugins.experts.Experts`."""
