defaults:
  - tnl_tiny.yaml
  - _tnn
