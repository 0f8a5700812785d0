# @package _global_
# The settings of _code, with the tuned recipe.
defaults:
  - _code
  - _recipe
  - _self_

hydra:
  sweeper:
    params:
      optimizer.lr: 0.006
