# What `sslbench demo` trains, in order.
methods: [carp, carl, swav, deepcluster-v2, sela-v2, dino, simclr]
