defaults:
  - tnl_tiny.yaml
  - _hybrid
