defaults:
  - tnl_tiny.yaml
  - _selective
