defaults:
  - tnl_1b.yaml
  - _hgrn
