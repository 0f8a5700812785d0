defaults:
  - tnl_1b.yaml
  - _selective
