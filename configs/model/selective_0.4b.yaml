defaults:
  - tnl_0.4b.yaml
  - _selective
