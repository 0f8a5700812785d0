defaults:
  - tnl_tiny.yaml
  - _hgrn
  - _self_

intermediate_size: 400  # makes up for the gate that linear attention has
