defaults:
  - tnl_tiny.yaml
  - _llama
