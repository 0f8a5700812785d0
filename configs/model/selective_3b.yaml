defaults:
  - tnl_3b.yaml
  - _selective
