# 6 of 64 experts and a shared one: for tnl, 5.0B parameters, of which 0.94B are active.
experts: 64
active_experts: 6
