defaults:
  - tnl_3b.yaml
  - _tnn
