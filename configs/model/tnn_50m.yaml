defaults:
  - tnl_50m.yaml
  - _tnn
