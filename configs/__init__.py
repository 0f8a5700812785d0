"""Run configs: typed schemas, YAML presets and their composition by Hydra."""
