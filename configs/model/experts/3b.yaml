# 9 of 64 experts and a shared one: for tnl, 13B parameters, of which 2.9B are active.
experts: 64
active_experts: 9
