"""Makes Hydra remember the merged presets, which are the same for most of the thousands of configs that tests compose.

Each distinct override is parsed once, and Hydra still applies all. A user's own folder of presets is read each time.
"""

import copy
import dataclasses

from hydra._internal import config_loader_impl as loader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

OWN_SOURCES = {"hydra.conf", "tnl.configs", ""}  # The last is Hydra's store.
list_defaults_plainly = loader.create_defaults_list
merge_plainly = loader.ConfigLoaderImpl._compose_config_from_defaults_list
parse_plainly = OverridesParser.parse_rule
parsed = {}  # the result for each text and rule of the grammar
listed = {}  # the defaults list for each choice of presets
merged = {}  # the config of each of those lists, by its id


def list_defaults(repo, overrides_list, **options):
    if any(source.path not in OWN_SOURCES for source in repo.get_sources()):
        return list_defaults_plainly(repo=repo, overrides_list=overrides_list, **options)
    choices = [override for override in overrides_list if "." not in override.key_or_group]
    key = (*(override.input_line for override in choices), *options.items())
    if key not in listed:
        listed[key] = list_defaults_plainly(repo=repo, overrides_list=choices, **options)
    if listed[key].config_overrides:  # as with optimizer={lr:0.5}, which names no preset
        return list_defaults_plainly(repo=repo, overrides_list=overrides_list, **options)
    merged.setdefault(id(listed[key].defaults), None)
    values = [x for x in overrides_list if "." in x.key_or_group and not x.is_sweep_override()]  # as Hydra does
    return dataclasses.replace(listed[key], config_overrides=values)


def merge(self, defaults, repo):
    if id(defaults) not in merged:
        return merge_plainly(self, defaults, repo)
    if merged[id(defaults)] is None:
        merged[id(defaults)] = merge_plainly(self, defaults, repo)
    return copy.deepcopy(merged[id(defaults)])


def parse(self, text, rule):
    if "(" in text:  # A function such as shuffle may give another result each time.
        return parse_plainly(self, text, rule)
    if (text, rule) not in parsed:
        parsed[text, rule] = parse_plainly(self, text, rule)
    return copy.deepcopy(parsed[text, rule])


def speed_up():
    OverridesParser.parse_rule = parse
    ConfigStore.__deepcopy__ = lambda self, memo: self  # It copies each config that it loads anyway.
    loader.create_defaults_list = list_defaults
    loader.ConfigLoaderImpl._compose_config_from_defaults_list = merge
