defaults:
  - tnl_50m.yaml
  - _llama
