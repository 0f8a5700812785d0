"""Scaling laws for `tnl fit`: `ladders.py` sorts runs into families, `law.py` fits each, and `study.py` joins them."""
