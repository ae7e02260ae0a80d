# What `sslbench demo` trains, in order. It must take under three minutes on two cores.
methods: [carp, swav, deepcluster-v2, dino, mira, simclr, supervised]
