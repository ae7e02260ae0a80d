carp: {}
