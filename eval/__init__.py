"""Scores trained models (`tnl eval`) and compares runs (`tnl compare`)."""
