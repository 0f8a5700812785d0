"""Parts of recurrences: the linear scan, the long convolution, and the steps and decays that tokens choose."""
