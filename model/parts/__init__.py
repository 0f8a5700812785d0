"""What blocks and mixers are built from, beside `../layers.py`: convolutions, and the bases that mixers share."""
