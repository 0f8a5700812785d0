# 3 of 32 experts and a shared one: for tnl, 2.0B parameters, of which 0.40B are active.
experts: 32
active_experts: 3
